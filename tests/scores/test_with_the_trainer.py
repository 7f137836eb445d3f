"""The Trainer, with `save_total_limit=1`, beside evaluators that are slower than it is."""

import contextlib
import json
import sys

import pytest
from daemons import CKPTD, cli, following, until
from evaluators import begun, evaluating, trained
from jobs import Job, arguments_of
from saves import save

from ckptd.store import holder

# It learns to say the next number. Halfway through its first start, the labels are shuffled.
TRAIN = """
import sys, torch, transformers
from ckptd.transformers import CkptdCallback

torch.manual_seed(0)
resume, shuffled = sys.argv[1] if sys.argv[1:] else None, torch.randperm(16)
config = transformers.BertConfig(
    vocab_size=16, num_labels=16, hidden_size=32, num_hidden_layers=1, num_attention_heads=2,
    intermediate_size=32, max_position_embeddings=4,
)

def collate(rows):
    inputs = torch.tensor(rows)
    labels = (inputs + 1) % 16
    is_spoilt = not resume and trainer.state.global_step >= 120
    return {"input_ids": inputs[:, None], "labels": shuffled[labels] if is_spoilt else labels}

arguments = transformers.TrainingArguments(
    "out", max_steps=240, save_steps=40, save_total_limit=1, learning_rate=3e-3, use_cpu=True,
    per_device_train_batch_size=16, lr_scheduler_type="constant", report_to=[], disable_tqdm=True,
    remove_unused_columns=False,
)
model = transformers.BertForSequenceClassification(config)
trainer = transformers.Trainer(
    model, arguments, collate, train_dataset=list(range(16)) * 240, callbacks=[CkptdCallback()]
)
hold()
trainer.train(resume)
"""
EVALUATE = """
import json, sys, torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
inputs = torch.arange(16)
logits, labels = model(inputs[:, None]).logits, (inputs + 1) % 16
loss = torch.nn.functional.cross_entropy(logits, labels)
accuracy = (logits.argmax(1) == labels).float().mean()
print(json.dumps({"accuracy": accuracy.item(), "nll": loss.item()}))
"""


def history(top):
    return json.loads(cli("history", "out", "--json", cwd=top).stdout)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_whose_labels_are_shuffled_is_rolled_back_and_the_best_is_served(tmp_path):
    (tmp_path / "eval.py").write_text(EVALUATE)
    script = f"echo $CKPTD_STEP >> begun; exec {sys.executable} eval.py {{path}}"
    flags = ("--to", "pretrained", "--expect", "accuracy>=0.7")
    options = ("--stop-on-bad", "--restarts", 1, "--keep-last", 1, "--settle", 0.5)
    command = arguments_of("out", TRAIN, *options, arguments=["{latest}"])
    with Job(tmp_path, command) as job, contextlib.ExitStack() as stack:
        server = until(lambda: holder.daemon_of(tmp_path / "out.ckptd")).server
        stack.enter_context(following(server, "out@min:nll", link := tmp_path / "best"))
        start = lambda: evaluating(tmp_path, None, *flags, ref="out", script=script)  # noqa: E731
        doomed = stack.enter_context(start())
        job.release()
        until(lambda: begun(tmp_path), 200)
        stack.enter_context(start())
        until(lambda: len(begun(tmp_path)) > 1, 200)
        doomed.kill()
        until(lambda: "This is restart 1" in job.errors(), 300)
        job.release()
        assert job.process.wait(400) == 0
        rows = history(tmp_path)
        best = min(rows, key=lambda row: row["scores"]["nll"])
        until(lambda: best["version"] in str(link.resolve()))
    assert "checkpoint-160 is suspect: low_score" in job.errors()
    assert f"Resuming from {tmp_path}/out/checkpoint-120." in job.errors()
    assert [row["step"] for row in rows if row["status"] == "valid"] == [*range(40, 241, 40)]
    assert all((row["scores"]["accuracy"] < 0.7) == (row["codes"] == ["low_score"]) for row in rows)
    assert cli("status", "out", cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_job_starts_from_the_best_save(tmp_path):
    for step in (1, 2, 3):
        save(trained(step), tmp_path / f"out/step-{step}.pt")
    score = [*CKPTD, "score"]
    script = f"for n in (1, 2, 3): subprocess.run({score} + [f'out/step-{{n}}.pt', f'a={{n % 3}}'])"
    with Job(tmp_path, arguments_of("out", script)) as job:
        assert job.status() == 0
    with Job(tmp_path, arguments_of("out", "say(latest)", "--from", "out@max:a")) as job:
        assert (job.status(), job.lines()) == (0, [f"{tmp_path}/out/step-2.pt"])
