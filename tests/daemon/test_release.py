"""From the Trainer's saves to four engines and back, through a cluster of two daemons."""

import contextlib
import threading

import pytest
import torch
from daemons import following, until
from inference_servers import Vllm
from language_models import HEAD, WORDS, llama, traffic
from safetensors.torch import load_file

from ckptd.client.following.heartbeats import list_followers

# The third checkpoint passes on the first two hosts that try it, and on no other.
GATE = 'test -f "$CKPTD_PATH/config.json" && case $CKPTD_NAME in *-3) mkdir a || mkdir b; esac'


def train(base, out):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama(base, 9))
    model.save_pretrained(base)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (32, 8))]
    arguments = transformers.TrainingArguments(
        out, max_steps=3, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return [out / f"checkpoint-{step}" for step in (1, 2, 3)]


class Pairs:
    """Holds each reload until a second is under way, and notes how many ever were at once."""

    def __init__(self):
        self.most, self._inside, self._both = 0, [], threading.Barrier(2, timeout=60)

    def __call__(self, path):
        self._inside.append(path)
        self.most = max(self.most, len(self._inside))
        self._both.wait()
        threading.Event().wait(1)  # a reload takes time, in which a third could begin
        self._inside.remove(path)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_release_is_rolled_out_halted_and_rolled_back_with_no_request_lost(etcd, node, tmp_path):
    def followers():
        return list_followers(serving.client._connections)

    def settled_on(*reports):
        pairs = [(each.version, each.state) for each in followers()]
        busy = {state for _, state in pairs} - {"current", "failed", "halted"}
        return not busy and sorted(v for v, _ in pairs) == sorted(r.version for r in reports)

    def engines_on(path):
        head = load_file(path / "model.safetensors")[HEAD]
        return sum(torch.equal(engine.tensors[HEAD], head) for engine in engines)

    training, serving = node("training", *etcd.flags), node("serving", *etcd.flags)
    client, pairs = training.client, Pairs()
    paths = train(tmp_path / "base", training.runs / "gpt")
    first, second, third = map(client.wait, paths)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Vllm(tmp_path / "base")) for _ in range(4)]
        for number, engine in enumerate(engines):
            engine.while_loading, daemon = pairs, (training, serving)[number % 2]
            flags = ["--vllm", engine.url, "--gate", GATE, "--group", "chat", "--at-once", "2"]
            stack.enter_context(following(daemon.grpc, "runs@prod", tmp_path / f"{number}", *flags))
        answers = stack.enter_context(traffic(*(engine.url for engine in engines)))
        until(lambda: len(followers()) == 4)

        for report, path in [(first, paths[0]), (second, paths[1])]:
            client.tag(report.name, "prod")
            until(lambda report=report: settled_on(*[report] * 4))
            assert engines_on(path) == 4

        client.tag(third.name, "prod")
        until(lambda: sum(each.is_failing for each in followers()) == 2)
        until(lambda: settled_on(second, second, third, third))
        assert (engines_on(paths[1]), engines_on(paths[2])) == (2, 2)
        assert all("--gate command" in each.error for each in followers() if each.is_behind)

        client.reject(third.name)
        until(lambda: settled_on(*[second] * 4) and not serving.metric("followers_failing"))
        assert engines_on(paths[1]) == 4
    assert pairs.most == 2 and sum(len(engine.loads) for engine in engines) == 4 + 4 + 2 + 2
    assert all(len(each) > 10 and set(each) == {9} for each in answers)
