"""Which files beside the weights belong to a save, and whose weights a loader would take."""

import argparse
import json
import os
import shutil
import threading
import time
from functools import partial

import pytest
import torch
from archives import SLAB
from daemons import following, until
from directories import age, contents, pretrained, sharded, trainer, write_json
from loaders import convert
from saves import codes, only, save, weights

import ckptd
from ckptd.layouts import membership, parts
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.survey import Surveyor
from ckptd.resume.latest import latest
from ckptd.verify.offline import Checker

pytestmark = pytest.mark.filterwarnings("ignore")

PRIVATE = ["hf_token.txt", "service-account.json", "keys.yaml", "train.py", "cookies.pkl", ".env"]


def write(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")
    return directory


def members(path, top=None, **globs):
    found = Surveyor(Candidates(**globs), top and str(top)).at(str(path))
    return {file.path for file in found.members} - {"config.json", "model.safetensors"}


def llama(seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def adapter(directory, base="org/base"):
    save(weights(7), directory / "adapter_model.safetensors", "safetensors")
    write_json(directory / "adapter_config.json", {"r": 8, "base_model_name_or_path": str(base)})
    return directory


@pytest.mark.parametrize("name", ["bert", "4711", "sft-epoch3", "final", "2026-01-01"])
def test_the_top_of_a_run_gives_only_what_its_loader_reads(name, tmp_path):
    top = write(pretrained(tmp_path / name), *PRIVATE, "vocab.txt", "aws_config.json")
    trainer(top / "checkpoint-5")
    note = only(convert(f"{top}/.", str(tmp_path / "got")), "ignored_file")
    assert contents(tmp_path / "got") == ["config.json", "model.safetensors", "vocab.txt"]
    assert all(name in note.message for name in PRIVATE) and "checkpoint" not in note.message


def test_include_adds_a_file_that_no_loader_reads(tmp_path):
    top = write(pretrained(tmp_path / "bert"), "labels.json", *PRIVATE)
    assert members(top, include=("labels.json", "bert")) == {"labels.json"}


def test_a_trainers_config_does_not_bring_what_it_names(tmp_path):
    top = write(pretrained(tmp_path / "bert"), "gcp.json", "train.py")
    write_json(top / "config.json", {"key_file": "gcp.json", "_target_": "train.Model"})
    assert members(top) == set()


def test_the_modules_of_sentence_transformers(tmp_path):
    needed = {"sentence_bert_config.json", "1_Pooling/config.json", "head/config.json", "mine.py"}
    top = write(pretrained(tmp_path / "embedder"), *needed, *PRIVATE, "data/rows.json")
    write_json(top / "modules.json", [{"path": "head", "type": "mine.Head"}])
    assert members(top) == {*needed, "modules.json"}


@pytest.mark.slow
def test_the_stock_loaders_open_the_mirror_of_a_model_with_its_own_code(tmp_path, monkeypatch):
    import tokenizers
    import transformers

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    (model := llama(1)).save_pretrained(top := tmp_path / "out")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": "one", "tools": "two"}
    tokenizer.save_pretrained(top)
    transformers.WhisperFeatureExtractor().save_pretrained(top)
    (top / "layers.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    (top / "net.py").write_text(
        "from .layers import Base\nclass Net(Base):\n    table = 'scales.npy'\n"
    )
    config = json.loads((top / "config.json").read_text())
    write_json(top / "config.json", config | {"auto_map": {"AutoModelForCausalLM": "net.Net"}})
    expected = contents(write(top, "scales.npy"))
    convert(str(write(top, *PRIVATE)), got := str(tmp_path / "got"))
    assert contents(tmp_path / "got") == expected
    loaded = transformers.AutoModelForCausalLM.from_pretrained(got, trust_remote_code=True)
    assert type(loaded).__name__ == "Net" and loaded.lm_head.weight.equal(model.lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained(got).chat_template["tools"] == "two"
    assert transformers.WhisperFeatureExtractor.from_pretrained(got).feature_size == 80


def test_a_save_from_when_more_files_counted_is_the_same_save(tmp_path):
    top = write(pretrained(tmp_path / "bert"), "args.json")
    before, now = Surveyor().at(str(top), copy_of="bert"), Surveyor().at(str(top))
    assert "args.json" in parts.of(before)
    assert parts.was_only_added_to(now, parts.of(before), before.stamp)


@pytest.mark.parametrize("step", ["step-1", "last", "step-1/actor"])
def test_a_step_has_all_that_was_saved_in_it(step, tmp_path):
    saved = {"dataloader_state.jsonl", "labels.csv", "eval_results.json", "loop.json"}
    top = write(pretrained(tmp_path / step), *saved, "train.log", "log.jsonl", "hf_token.txt")
    assert members(top) == saved


def test_a_part_that_is_saved_again_unchanged_hides_no_lost_file(run, tmp_path):
    for step, seconds in ((1, 7200), (2, 3600), (3, 0)):
        made = tmp_path / f"step-{step}"
        age(save(weights(4711), made / "vae.pt"), 1)
        pretrained(made, step)
        if step < 3:
            (made / "loop.json").write_text(f'{{"position": {step}}}')
        run.path.mkdir(exist_ok=True)
        report = run.client.wait(age(made, seconds).rename(run / made.name))
    assert only(report, "structure_changed").file == "loop.json"


def test_a_key_in_a_steps_folder_stays_out_but_a_payload_of_that_name_does_not(tmp_path):
    saved = {"heads/secret.pt", "snap/.snapshot_metadata"}
    saved |= {"snap/0/model/token", "snap/replicated/app/secret"}
    keys = ["keys/id_rsa", "tls/own.pem", "hub/token", "certs/2026/key.pem", "sharded/env/token"]
    keys += ["snap/token", "snap/certs/2026/key.pem"]
    assert members(write(pretrained(tmp_path / "step-1"), *saved, *keys)) == saved


def test_only_a_nodes_share_is_a_snapshot_without_its_metadata(tmp_path):
    saved = {f"snap/{SLAB}", "snap/1/model/token"}
    top = write(pretrained(tmp_path / "step-1"), *saved, "certs/2026/key.pem", "sharded/env/token")
    assert members(top, node_local=True) == saved
    assert members(top) == {f"snap/{SLAB}"}


def test_only_a_table_of_state_is_expected_of_the_next_step(run):
    run.client.wait(write(pretrained(run / "step-1", 1), "sampler_state.jsonl", "labels.csv"))
    second = write(pretrained(run / "step-2", 2), "sampler_state.jsonl")
    assert run.client.wait(second).status == "valid"
    report = run.client.wait(pretrained(run / "step-3", 3))
    assert only(report, "structure_changed").file == "sampler_state.jsonl"


def test_a_steps_only_file_keeps_its_name_and_brings_what_was_saved_with_it(run, tmp_path):
    step = write(run / "step-1", "labels.csv", "hf_token.txt", "train.log")
    first = run.client.wait(path := save(weights(), step / "model.pt"))
    assert first.name.endswith("step-1/model.pt")
    assert only(first, "ignored_file").message.endswith(": step-1/hf_token.txt.")

    write(step, "dataloader_state.jsonl")
    assert (second := run.client.wait(path)).version != first.version
    for _ in range(2):
        got = run.client.fetch(first.name, f"{tmp_path}/all/")
        assert contents(got.parent) == ["dataloader_state.jsonl", "labels.csv", "model.pt"]
    assert run.client.fetch(first.name, tmp_path / "one/m.pt").read_bytes() == got.read_bytes()
    assert contents(tmp_path / "one") == ["m.pt"]
    assert run.client.load(first.name).keys() == weights().keys()

    (step / "dataloader_state.jsonl").unlink()  # as rotation begins
    assert run.client.wait(path).version == second.version


def test_a_numbered_job_with_one_file_gives_only_its_state(tmp_path):
    save(weights(), write(tmp_path / "4711", *PRIVATE, "loader_state.json") / "model.pt")
    (found,) = Surveyor().listing(str(tmp_path / "4711"), "runs/4711").checkpoints
    assert [file.path for file in found.beside] == ["loader_state.json"]


ARRAYS = ["rng.npz", "loader/rank_0.json", "loader/queue/0.npy"]


def test_a_steps_only_file_brings_arrays_and_folders_that_come_after_its_verdict(run, tmp_path):
    step = save(weights(), run / "step-1/model.pt").parent
    name, expected = run.client.wait(step).name, ["model.pt"]
    for late in ARRAYS:
        write(step, late, "logs/rank_0.txt", "loader/hf_token.txt")
        expected = sorted([*expected, late])
        fetched = partial(run.client.fetch, run.name, f"{tmp_path}/all/")
        until(lambda: contents(fetched().parent) == expected)  # noqa: B023
    assert run.client.wait(step).name == name
    assert run.client.fetch(name, tmp_path / "one/m.pt").is_file()
    assert contents(tmp_path / "one") == ["m.pt"]


def test_follow_and_a_steps_own_name_give_its_only_file_with_the_rest(run, tmp_path):
    step = save(weights(), run / "step-1/model.pt").parent
    assert run.client.wait(step).status == "valid"
    with following(run.daemon.grpc, run.name, link := tmp_path / "model.pt"):
        until(link.is_file)
        write(step, "loader/state.json")
        until(lambda: (link.resolve().parent / "loader/state.json").exists())
    run.client.fetch(f"{run.name}/step-1", tmp_path / "got")
    assert contents(tmp_path / "got") == ["loader/state.json", "model.pt"]


def test_a_link_that_is_not_followed_beside_a_steps_only_file(run, tmp_path):
    path = save(weights(), run / "step-1/model.pt")
    assert run.client.wait(path).status == "valid"
    (path.parent / "loader").symlink_to(write(tmp_path / "elsewhere", "state.json"))
    report = run.client.wait(path)
    assert (report.status, only(report, "linked_file").file) == ("suspect", "loader")


@pytest.mark.parametrize(
    ("leaf", "more"),
    [
        ("4711", []),
        ("2026-01-01", []),
        ("last", ["labels.csv"]),
        ("round_5", ["labels.csv"]),
        ("20000000_steps", ["labels.csv"]),
        ("resnet_epoch_50", ["labels.csv"]),
        ("epoch=3-step=50", ["labels.csv", "queue.dat", "data/0.txt"]),
    ],
)
def test_the_less_a_name_says_of_a_step_the_less_its_only_file_brings(tmp_path, leaf, more):
    state = ["loader_state.json", "rng.npz"]
    top = write(tmp_path / leaf, *state, "labels.csv", "queue.dat", "data/0.txt", "hf_token.txt")
    save(weights(), top / "model.pt")
    (found,) = Surveyor().listing(str(top), f"runs/{leaf}").checkpoints
    assert {file.path for file in found.beside} == {*state, *more}


@pytest.mark.parametrize("leaf", ["10k", "20k", "2000_steps", "20000000_steps", "2026-01-01_12-30"])
def test_a_model_brings_its_side_files_unless_it_is_named_by_a_date(tmp_path, leaf):
    found = Surveyor().at(str(write(pretrained(tmp_path / leaf, 1), "label_map.json")))
    assert found.left_out == (("label_map.json",) if leaf.startswith("2026") else ())


def test_a_step_is_one_checkpoint_if_files_lie_beside_its_only_directory(run, tmp_path):
    first = write(pretrained(run / "step_1/actor", 1).parent, "README.md", "train.log")
    assert run.client.wait(first).name == f"{run.name}/step_1/actor"
    write(first, "data.jsonl", "loop.json", "hf_token.txt")
    assert run.client.wait(first).name == f"{run.name}/step_1"
    model = ["config.json", "model.safetensors"]
    saved = ["README.md", *(f"actor/{name}" for name in model), "data.jsonl", "loop.json"]
    assert contents(run.client.fetch(run.name, tmp_path / "step")) == saved
    assert contents(run.client.fetch(f"{run.name}/step_1/actor", tmp_path / "actor")) == model

    run.client.wait(write(pretrained(run / "step_2/actor", 2).parent, "loop.json"))
    third = pretrained(run / "step_3/actor", 3).parent
    assert only(run.client.wait(third), "missing_file").file == "loop.json"
    assert run.client.wait(write(third, "loop.json")).status == "valid"


@pytest.mark.parametrize("steps", [{1}, {1, 3}])
def test_a_file_beside_only_some_steps_directories_is_not_missed(run, steps):
    for step in range(1, 6):
        top = pretrained(run / f"step_{step}/hf", step).parent
        write(top, *(["args.yaml", "features.npy"] if step in steps else []))
        assert run.client.wait(top).status == "valid"
    assert latest(str(run.path), None, Checker(), print).startswith(str(top))


def test_state_beside_a_steps_directory_is_missed_at_once(run):
    run.client.wait(write(pretrained(run / "step_1/hf", 1).parent, "loader_state.json"))
    report = run.client.wait(pretrained(run / "step_2/hf", 2).parent)
    assert only(report, "missing_file").file == "loader_state.json"


def test_the_weights_that_a_config_names_are_the_ones_that_count(tmp_path):
    top = pretrained(tmp_path / "out")
    shutil.copy(top / "model.safetensors", top / "tuned.safetensors")
    config = json.loads((top / "config.json").read_text())
    write_json(top / "config.json", config | {"transformers_weights": "tuned.safetensors"})
    assert members(top) == {"tuned.safetensors"}

    top = sharded(tmp_path / "shards")
    shutil.copy(pretrained(tmp_path / "old", 5) / "model.safetensors", top)
    os.utime(top / "model.safetensors", (1, 1))
    assert "mixed_save" in codes(ckptd.check(top))
    config = json.loads((top / "config.json").read_text())
    named = {"transformers_weights": "model.safetensors.index.json"}
    write_json(top / "config.json", config | named)
    assert only(report := ckptd.check(top), "ignored_file").file == "model.safetensors"
    assert report.status == "valid"


@pytest.mark.parametrize("side", ["data.jsonl", "loader/0.npy", "actor/loader/0.npy"])
def test_latest_gives_a_step_that_has_more_than_its_only_directory(tmp_path, side):
    write(pretrained(tmp_path / "step_1/actor").parent, side)
    assert latest(str(tmp_path), None, Checker(), print) == str(tmp_path / "step_1")
    assert members(tmp_path / "step_1") == {side, "actor/config.json", "actor/model.safetensors"}


def test_a_numbered_job_with_one_directory_gives_only_its_state(tmp_path):
    top = write(pretrained(tmp_path / "4711/hf").parent, *PRIVATE, "data_loader.py")
    assert Surveyor().at(str(top)) is None
    write(top, "loader_state.json")
    assert members(top) == {"loader_state.json", "hf/config.json", "hf/model.safetensors"}
    write(top / "hf", "keys.yaml")
    assert Surveyor().at(str(top)) is None


def test_all_nodes_give_a_node_local_save_one_name(tmp_path):
    step = write(pretrained(tmp_path / "step_1/actor").parent, "of_rank_0.json")
    assert Surveyor(Candidates(node_local=True)).at(str(step)) is None


def test_a_stopping_daemon_mirrors_what_was_just_added_to_a_judged_save(serve):
    daemon = serve("--settle", "30")
    steps = {name: pretrained(daemon.runs / name / "step-1", len(name)) for name in ("a", "bb")}
    for step in steps.values():
        assert daemon.client.wait(step).status == "valid"
    write(steps["a"], "loop.json")
    write(steps["bb"], "labels.csv")
    daemon.stop()
    assert {"loop.json", "labels.csv"} <= {p.name for p in daemon.store.glob("mirrors/*/files/*")}


def test_a_late_table_need_not_wait_long_for_a_daemon_that_stops(tmp_path, monkeypatch):
    step = pretrained(tmp_path / "step-1")
    write(step, "labels.csv", "metrics.csv")
    monkeypatch.setattr(membership, "_written_ns", lambda file: file.stamp.ctime_ns - 50 * 10**9)
    now_ns = time.time_ns() + 2 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: now_ns)
    assert members(step) == set()
    found = Surveyor(is_hurried=True).at(str(step))
    assert "labels.csv" in {file.path for file in found.members}
    assert found.left_out == ("metrics.csv",)


@pytest.mark.parametrize("token", [None, "hf_dummy"])
def test_the_trainers_arguments_are_left_out_if_they_hold_a_token(token, tmp_path):
    step = trainer(tmp_path / "checkpoint-5")
    save(argparse.Namespace(save_only_model=False, hub_token=token), step / "training_args.bin")
    assert convert(str(step), str(got := tmp_path / "copy/checkpoint-5")).status == "valid"
    assert (got / "training_args.bin").exists() == (token is None)
    assert ckptd.check(got).status == "valid"


def test_a_log_that_grows_holds_up_no_verdict(run):
    step, stop = pretrained(run / "step-1"), threading.Event()

    def log():
        with (step / "metrics.csv").open("a", buffering=1) as file:
            while not stop.wait(0.02):
                file.write("1,2\n")

    (thread := threading.Thread(target=log)).start()
    try:
        run.becomes("step-1", "valid")
        assert run.client.wait(step).status == "valid"
    finally:
        stop.set()
        thread.join()
    assert run.failures() == {}


def test_a_late_table_joins_once_it_has_been_quiet_for_as_long(tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "_LATE_NS", 0)
    step = pretrained(tmp_path / "step-1")
    saved_ns = (step / "model.safetensors").stat().st_ctime_ns
    until(lambda: write(step, "labels.csv").joinpath("labels.csv").stat().st_mtime_ns > saved_ns)
    written_ns = (step / "labels.csv").stat().st_mtime_ns
    for now_ns, expected in ((written_ns, set()), (2 * written_ns - saved_ns, {"labels.csv"})):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda now_ns=now_ns: now_ns)
            assert members(step) == expected


def test_a_link_to_a_file_elsewhere_is_mirrored(run, tmp_path):
    step = pretrained(run / "step-1")
    (step / "labels.csv").symlink_to(write(tmp_path, "labels.csv") / "labels.csv")
    (step / "frozen.pt").symlink_to(save(weights(5), tmp_path / "base.pt"))
    assert run.client.wait(step).status == "valid"
    assert contents(run.client.fetch(run.name, tmp_path / "got")) == contents(step)


@pytest.mark.parametrize("why", ["other name", "private", "large", "folder", "credential"])
def test_a_link_that_may_not_be_followed_makes_a_save_suspect(why, run, tmp_path):
    step, target = pretrained(run / "step-1"), write(tmp_path, "rows.json") / "rows.json"
    if why == "private":
        target.chmod(0o600)
    elif why == "large":
        os.truncate(target, 1 << 30)
    else:
        token = write(run.path, "hf_token.txt") / "hf_token.txt"
        other = write(tmp_path, "other.json") / "other.json"
        target = {"other name": other, "folder": tmp_path, "credential": token}[why]
    (step / "rows.json").symlink_to(target)
    report = run.client.wait(step)
    assert (report.status, only(report, "linked_file").file) == ("suspect", "rows.json")
    assert members(step, run.path) == set()
    if why != "folder":
        assert members(step, run.path, require=("rows.json",)) == {"rows.json"}


def test_another_users_link_does_not_leave_the_watched_directory(tmp_path, monkeypatch):
    step = pretrained(tmp_path / "runs/step-1")
    (step / "vocab.txt").symlink_to(write(tmp_path, "vocab.txt") / "vocab.txt")
    assert members(step, step.parent) == {"vocab.txt"}
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert members(step, step.parent) == set()


def in_dtype(seed, dtype):
    return {key: value.to(dtype) for key, value in weights(seed).items()}


def as_bin(directory, state):
    return pretrained(directory, file="pytorch_model.bin", state=state)


def renamed(seed, pattern):
    return {pattern.format(key): value for key, value in weights(seed).items()}


def adapter_of_neighbour(directory):
    return adapter(directory, base=directory.with_name("base"))


def with_its_base(directory):
    return shutil.copytree(pretrained(directory.with_name("base")), directory, dirs_exist_ok=True)


def as_variant(directory, name, seed):
    return pretrained(directory, file=f"model.{name}.safetensors", state=in_dtype(seed, torch.half))


def sharded_trainer(directory):
    (trainer(directory, 2, step=5) / "model.safetensors").unlink()
    return sharded(directory, 2)


# An earlier save, a later one in the same directory, and the stale file that loaders would use.
MODEL = "model.safetensors"
LEFTOVERS = {
    "adapter under a model": (adapter, pretrained, "adapter_model.safetensors"),
    "model under an adapter": (pretrained, adapter, MODEL),
    "one file under shards": (pretrained, lambda d: sharded(d, 2), MODEL),
    "another dtype": (pretrained, lambda d: as_bin(d, in_dtype(2, torch.bfloat16)), MODEL),
    "another model": (pretrained, lambda d: as_bin(d, {"w": torch.ones(3, 5, 7)}), MODEL),
    "a variant": (pretrained, lambda d: as_variant(d, "fp16", 2), MODEL),
    "a bin to resume from": (lambda d: as_bin(d, weights()), sharded_trainer, "pytorch_model.bin"),
    "other names": (pretrained, lambda d: as_bin(d, renamed(2, "module.{}")), MODEL),
    "other modules": (pretrained, lambda d: as_bin(d, renamed(2, "{}_of_v_proj")), MODEL),
    "a copy with a prefix": (pretrained, lambda d: as_bin(d, renamed(0, "module.{}")), None),
    "a renamed copy": (pretrained, lambda d: as_bin(d, renamed(0, "{}_of_v_proj")), None),
    "a base that is brought to its adapter": (adapter_of_neighbour, with_its_base, None),
    "a merged model": (lambda d: adapter(d, base=d), pretrained, "adapter_model.safetensors"),
    "an adapter on its base": (pretrained, lambda d: adapter(d, base=d), None),
    "a rounded copy": (pretrained, lambda d: as_bin(d, in_dtype(0, torch.bfloat16)), None),
    "a rounded variant": (pretrained, lambda d: as_variant(d, "fp16", 0), None),
    "an average": (pretrained, lambda d: as_variant(d, "ema", 2), None),
    "shards under one file": (sharded, lambda d: pretrained(d, 2), None),
    "a bin under safetensors": (lambda d: as_bin(d, weights(2)), pretrained, None),
}


@pytest.mark.parametrize("case", LEFTOVERS)
def test_what_an_earlier_run_has_left(case, tmp_path):
    earlier, later, stale = LEFTOVERS[case]
    report = ckptd.check(later(age(earlier(tmp_path / "out"), 3600)))
    assert report.status == ("suspect" if stale else "valid"), report.findings
    assert not stale or only(report, "mixed_save").file == stale


def test_a_model_and_an_adapter_that_were_saved_or_copied_together(tmp_path):
    top = pretrained(adapter(tmp_path / "out"))
    assert ckptd.check(top).status == "valid"
    shutil.copytree(top, tmp_path / "copy", copy_function=shutil.copy)
    assert ckptd.check(tmp_path / "copy").status == "valid"


@pytest.mark.slow
def test_transformers_does_use_an_earlier_runs_adapter(tmp_path):
    import peft
    import transformers

    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(1), config).save_pretrained(top := tmp_path / "out")
    (model := llama(2)).save_pretrained(age(top, 3600))
    loaded, tokens = transformers.AutoModelForCausalLM.from_pretrained(top), torch.arange(4)[None]
    assert not torch.allclose(loaded(tokens).logits, model(tokens).logits)
    assert "mixed_save" in codes(ckptd.check(top))
