"""`ckptd.save` in this process, with its real helper."""

import argparse
import errno
import io
import os
import random
import signal
import threading
import zipfile

import psutil
import pytest
import safetensors.torch
import torch
from daemons import until
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from saves import diverged, training_state, weights

import ckptd
from ckptd.formats import zip_write
from ckptd.saving import buffers, outcomes, saver
from ckptd.system import free_memory

pytestmark = pytest.mark.filterwarnings("ignore")


def helper():
    def is_ours(process):
        words = process.info["cmdline"] or [""]
        return words[-1] == str(os.getpid()) and "ckptd.saving.helper" in " ".join(words)

    (found,) = filter(is_ours, psutil.process_iter(["cmdline"]))
    return found


@pytest.fixture
def paused(tmp_path):
    """The helper, which writes nothing until it is resumed."""
    ckptd.save({}, tmp_path / "first.pt").result()
    (tmp_path / "first.pt").unlink()
    (process := helper()).suspend()
    yield process
    if process.is_running():
        process.resume()
    outcomes.wait_for_all()


def odd_things():
    base, scaled = torch.arange(24.0).reshape(4, 6), torch.ones(3, dtype=torch.int8)
    scaled.scale = torch.tensor(0.5)
    return {
        "views": [base, base.t(), base[1:, ::2], base[0].expand(3, 6)],
        "types": [torch.ones(3).to(t) for t in (torch.bfloat16, torch.bool, torch.float8_e5m2)],
        "lazy": torch.tensor([1 + 2j]).conj(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "leaf": torch.ones(2, requires_grad=True),
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_tensor(base, 0.1, 1, torch.qint8),
        "empty": [torch.empty(0, 3), torch.empty(2, device="meta")],
        "attribute": scaled,
        "storages": [torch.ones(2).storage(), torch.ones(2).untyped_storage()],
        "large": torch.randn(300, 1000),
    }


@pytest.mark.parametrize(
    "make",
    [odd_things, training_state, lambda: torch.nn.Linear(2, 2), lambda: None],
    ids=["odd tensors", "a training state", "a module", "no tensor"],
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_its_records_are_those_of_torch_save(tmp_path, make, protocol):
    def records(file):
        with zipfile.ZipFile(file) as archive:  # which checks the CRCs too
            names = [name for name in archive.namelist() if "serialization_id" not in name]
            return [
                (name, archive.getinfo(name).header_offset, archive.read(name)) for name in names
            ]

    value, path = make(), tmp_path / "a.pt"
    assert ckptd.save(value, path, pickle_protocol=protocol).result() == path
    torch.save(value, expected := io.BytesIO(), pickle_protocol=protocol)
    assert records(path) == records(expected)
    assert ckptd.check(path).status == "valid" and os.listdir(tmp_path) == ["a.pt"]


def test_weights_only_and_mmap_open_it(tmp_path):
    path = ckptd.save(odd := {"views": odd_things()["views"]}, tmp_path / "a.pt").result()
    assert_same(torch.load(path, weights_only=True, mmap=True), odd)
    with pytest.raises(Exception, match="Namespace"):
        torch.load(ckptd.save(argparse.Namespace(), path).result())


@given(st.lists(st.sampled_from([0, 1, 63, 64, 2**32 - 200, 2**32 - 1, 2**33]), max_size=6))
def test_the_places_of_records_are_the_layouts(sizes):
    table = [(f"a/{'x' * n}", size) for n, size in enumerate(sizes)]
    layout, starts, at = zip_write.Layout(), [], 0
    for name, size in table:
        starts.append(at + len(layout.header(name, size)))
        at = starts[-1] + size + len(layout.trailer(name, size, 0))
    assert zip_write.places(table, 64) == (starts, at + len(layout.ending()))


@pytest.mark.parametrize("memory", ["1GiB", "0"])
def test_safetensors(tmp_path, monkeypatch, memory):
    monkeypatch.setenv(buffers.VARIABLE, memory)
    base = torch.randn(5, 3, requires_grad=True)
    state = {"a": base, "t": base.t(), "odd": torch.ones(3).bool(), "none": torch.empty(0, 2)}
    state |= {"scalar": torch.tensor(1.5).double(), "half": torch.ones(3).bfloat16()}
    base.is_initialized = True  # as libraries mark their parameters
    path = ckptd.save(state, tmp_path / "a.safetensors").result()
    torch.testing.assert_close(safetensors.torch.load_file(path), state, rtol=0, atol=0)
    for wrong in ({"model": state}, {"step": 1}, [base], {1: base}):
        with pytest.raises(ckptd.CkptdError, match="safetensors holds only"):
            ckptd.save(wrong, path)
    assert os.listdir(tmp_path) == [path.name]


def test_a_large_file_goes_past_the_cache(tmp_path):
    state = {"w": torch.arange(35_000_003, dtype=torch.int32), "step": 1}
    assert_same(torch.load(ckptd.save(state, tmp_path / "a.pt").result(), mmap=True), state)


def test_calls_do_not_wait_for_each_other_and_land_in_order(tmp_path, paused):
    state, futures = {"w": torch.zeros(100_000)}, []
    for name in ("model", "optimizer", "model"):
        futures.append(ckptd.save(state, tmp_path / f"{name}.pt"))
        state["w"] += 1
    assert not any(future.done() or future.cancel() for future in futures)
    assert not list(tmp_path.glob("[!.]*"))
    paused.resume()
    futures[-1].result()
    assert [torch.load(future.result(0))["w"].unique().tolist() for future in futures] == [
        [2],
        [1],
        [2],
    ]


def test_past_its_bound_a_call_waits(tmp_path, paused, monkeypatch):
    monkeypatch.setenv(buffers.VARIABLE, "5MB")
    state = {"w": torch.zeros(500_000)}
    first, _ = (ckptd.save(state, tmp_path / f"{n}.pt") for n in (1, 2))
    third = threading.Thread(target=ckptd.save, args=(state, tmp_path / "3.pt"))
    third.start()
    third.join(0.3)
    assert third.is_alive()
    paused.resume()
    third.join()
    assert first.done()
    assert sum(each.size_bytes for each in saver._saver._helper.buffers._all) <= 5_000_000


@pytest.mark.parametrize("why", ["the bound", "no free memory", "the legacy format"])
def test_it_saves_by_itself_where_the_helper_cannot(tmp_path, monkeypatch, why):
    earlier = ckptd.save({"w": torch.zeros(9)}, path := tmp_path / "a.pt")
    options = {"_use_new_zipfile_serialization": why != "the legacy format"}
    if why == "the bound":
        monkeypatch.setenv(buffers.VARIABLE, "1MB")
    monkeypatch.setattr(buffers, "memory_bytes", lambda: (1 << 40, 0))
    state = {"w": torch.ones(40_000_000 if why == "no free memory" else 1_000_000)}
    assert ckptd.save(state, path, **options).done() and earlier.done()
    assert_same(torch.load(path), state)
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_cgroup_limits_the_free_memory(tmp_path):
    (own := tmp_path / "job/step").mkdir(parents=True)
    for group, limit in ((own, "max"), (own.parent, 1000)):
        (group / "memory.max").write_text(f"{limit}\n")
        (group / "memory.current").write_text("900\n")
        (group / "memory.stat").write_text("shmem 100\nactive_file 20\ninactive_file 300\n")
    assert free_memory.memory_limits(tmp_path, "job/step") == [(1000, 420)]


def test_a_failure_keeps_the_earlier_file_and_is_raised_once(tmp_path):
    path = ckptd.save(weights(1), tmp_path / "a.pt").result()
    limits = (process := helper()).rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ckptd.SaveFailed, match=r"a\.pt: File too large") as caught:
            ckptd.save(weights(2), path).result()
        until(ckptd.save(weights(3), path).done)
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EFBIG
    with pytest.raises(ckptd.SaveFailed, match=r"a\.pt"):  # nobody had asked
        ckptd.save(weights(4), tmp_path / "b.pt")
    ckptd.save(weights(5), tmp_path / "c.pt").result()
    assert_same(torch.load(path), weights(1))
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt", "c.pt"]


def test_what_can_be_known_at_the_call_is_raised_there(tmp_path, monkeypatch):
    with pytest.raises(ckptd.SaveFailed, match=r"nowhere/a\.pt: No such file"):
        ckptd.save({}, tmp_path / "nowhere/a.pt")
    with pytest.raises(Exception, match="pickle"):
        ckptd.save({"f": threading.Lock()}, tmp_path / "a.pt")
    monkeypatch.setenv(buffers.VARIABLE, "much")
    with pytest.raises(ckptd.CkptdError, match="not a size"):
        ckptd.save({}, tmp_path / "a.pt")
    assert os.listdir(tmp_path) == []


def test_a_helper_that_is_killed_fails_its_saves_and_is_replaced(tmp_path, paused):
    lost = ckptd.save(weights(), tmp_path / "a.pt")
    paused.send_signal(signal.SIGKILL)
    assert "killed" in str(lost.exception()) and os.listdir(tmp_path) == []
    until(lambda: not saver._saver._helper.is_alive)
    assert ckptd.save(weights(), tmp_path / "a.pt").result().exists()


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_signals_handler_may_save_and_raise_in_mid_call(tmp_path, monkeypatch, is_sent):
    def interrupted(self, kind, *rest):
        if kind != "write" or is_sent:
            send(self, kind, *rest)
        if kind == "write":
            monkeypatch.undo()
            assert ckptd.save(1, tmp_path / "handler.pt").done()
            raise KeyboardInterrupt

    send = saver._Helper.send
    monkeypatch.setattr(saver._Helper, "send", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ckptd.save(2, tmp_path / "a.pt")
    assert torch.load(ckptd.save(3, tmp_path / "a.pt").result(10)) == 3
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "handler.pt"] and not saver._saver._helper.jobs


def test_it_follows_links_modes_and_a_directory_that_is_renamed(tmp_path, paused, monkeypatch):
    (tmp_path / "step.tmp").mkdir()
    (real := tmp_path / "real.pt").touch(0o600)
    (tmp_path / "last.pt").symlink_to(real)
    monkeypatch.chdir(tmp_path)
    futures = [ckptd.save(weights(), name) for name in ("last.pt", "step.tmp/model.pt")]
    os.rename("step.tmp", "step")
    monkeypatch.chdir("/")
    paused.resume()
    futures[-1].result()
    assert (tmp_path / "last.pt").is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert real.stat().st_size == (tmp_path / "step/model.pt").stat().st_size > 0


def test_an_open_file_is_written_at_once():
    file = io.BytesIO()
    assert ckptd.save(weights(), file).done()
    assert_same(torch.load(io.BytesIO(file.getvalue())), weights())


def test_memory_is_reused(tmp_path):
    chance, held = random.Random(0), set()
    for step in range(200):
        state = {"w": torch.zeros(100_000 + chance.randrange(100))}
        ckptd.save(state, tmp_path / "a.pt").result() if step else None
        held |= {each.number for each in saver._saver._helper.buffers._all} if step > 70 else set()
    assert len(held) == 1


def test_a_guard_waits_for_neither_the_disk_nor_the_verdict(run, paused):
    guard = ckptd.Guard(run.daemon.grpc, on_bad="stop")
    good = guard.save(weights(), run / "step-1.pt")
    bad = guard.save(lambda: ckptd.save(diverged(), run / "step-2.pt"), run / "step-2.pt")
    assert not (good.done() or bad.done())
    paused.resume()
    assert good.result().status == "valid"
    until(bad.done)
    with pytest.raises(ckptd.BadCheckpoint, match="non_finite"):
        ckptd.save(weights(), run / "step-3.pt")


def test_lightning_removes_no_save_before_the_next_has_landed(run, paused):
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    from ckptd.lightning import CkptdCheckpointIO

    class Model(BoringModel):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                paused.resume()
                outcomes.wait_for_all()
                paused.suspend()

        def on_train_end(self):
            seen.extend(path.name for path in run.path.glob("*.ckpt"))
            paused.resume()

    seen = []
    rotation = lightning.callbacks.ModelCheckpoint(run.path, "c-{step}", every_n_train_steps=1)
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    plugin = CkptdCheckpointIO(run.daemon.grpc)
    trainer = lightning.Trainer(max_steps=3, callbacks=[rotation], plugins=[plugin], **options)
    trainer.fit(Model())
    assert seen == ["c-step=1.ckpt"] and os.listdir(run.path) == ["c-step=3.ckpt"]
    assert plugin.load_checkpoint(rotation.best_model_path)["global_step"] == 3


def test_lightning_keeps_the_save_whose_successor_has_failed(run, paused):
    pytest.importorskip("lightning.pytorch")
    from ckptd.lightning import CkptdCheckpointIO

    plugin = CkptdCheckpointIO(run.daemon.grpc)
    torch.save(weights(), best := run / "best.ckpt")
    plugin.save_checkpoint(weights(), run / ("x" * 300))
    plugin.remove_checkpoint(best)
    plugin.save_checkpoint(weights(), run / "last.ckpt")
    paused.resume()
    with pytest.raises(ckptd.SaveFailed):
        plugin.teardown()
    assert best.exists()
