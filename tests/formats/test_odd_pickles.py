"""Pickles that are costly to read, or that hold what only a GPU can rebuild."""

import pickle

import pytest
import torch
from saves import codes, only, rezip, save

import ckptd
from ckptd.formats import limits
from ckptd.objects.options import Options
from ckptd.tools import convert, diff, inspection


class GpuGenerator:
    def __reduce__(self):
        state = torch.zeros(16, dtype=torch.uint8)
        return torch.Generator, (torch.device("cuda", 1),), (2**63 + 5, 8, state)


@pytest.mark.parametrize(
    ("format", "protocol"), [("torch-zip", 2), ("torch-zip", 4), ("torch-legacy", 2)]
)
def test_a_gpus_generator_becomes_the_cpus_with_its_seed(format, protocol, tmp_path, checker):
    on_cpu = torch.Generator().manual_seed(1)
    torch.rand(3, generator=on_cpu)
    state = {"gpu": GpuGenerator(), "w": torch.ones(2)}
    state |= {"cpu": on_cpu} if format == "torch-zip" else {}  # torch's legacy loader breaks one
    report = checker(path := save(state, tmp_path / "a.pt", format, protocol=protocol))
    assert report.status == "valid" and "load" in report.checks
    assert str(2**63 + 5) in only(report, "cuda_in_code").message
    convert.mirror(str(path), str(mirror := tmp_path / "mirror.pt"))
    assert ckptd.check(mirror).status == "valid"
    loaded = torch.load(mirror, weights_only=False)
    assert loaded["gpu"].get_state().equal(torch.Generator().manual_seed(2**63 + 5).get_state())
    assert loaded.get("cpu", on_cpu).get_state().equal(on_cpu.get_state())


@pytest.mark.parametrize(
    "item", [pickle.EMPTY_SET, pickle.EMPTY_DICT, pickle.NONE, pickle.MARK, pickle.BINGET + b"\0"]
)
def test_too_many_objects_are_refused(item, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OBJECT_BYTES", 1 << 20)
    many = b"\x80\x04\x8c\1aq\0](" + item * 100_000 + b"e."
    path = rezip(save({}, tmp_path / "a.pt"), lambda n, data: many if n == "data.pkl" else data)
    report = ckptd.check(path)
    assert (report.status, codes(report)) == ("unreadable", {"limit_exceeded"})


def test_real_tensors_do_not_use_up_the_room_for_objects(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OBJECT_BYTES", 1 << 20)
    state = {f"experts.{n}.weight": torch.ones(2, 2) for n in range(3000)}
    assert ckptd.check(save(state, tmp_path / "a.pt", device="cuda:0")).tensors == 3000


def test_shared_parts_are_listed_a_bounded_number_of_times(tmp_path):
    nested, numbers = {"w": torch.ones(2)}, list(range(5000))
    for _ in range(40):
        nested = [nested, nested]
    for value, most in ((nested, 20_000), ([numbers] * 5000, 100)):
        path = str(save(value, tmp_path / "a.pt"))
        assert 0 < len(inspection.inspect(path, None).entries) < most
    assert diff.diff(path, path, None).changes == []


def test_a_large_state_that_stands_twice_is_named_in_both_places(tmp_path):
    state = dict.fromkeys(map(str, range(30_000)), 1) | {"w": torch.ones(2)}
    assert ckptd.check(save([state, state, state], tmp_path / "a.pt")).tensors == 3


def to_torch(source, dtype=None):
    target = str(source.with_name("b.pt"))
    return convert.export(str(source), target, Options(to="torch", dtype=dtype))[1]


def test_a_tensor_that_hangs_on_another_is_kept(tmp_path):
    state = {"p": torch.nn.Parameter(torch.ones(2)), "t": torch.ones(2)}
    state["p"].scale, state["t"].scale, state["t"].flag = torch.ones(1), torch.ones(1), True
    assert to_torch(save(state, tmp_path / "a.pt")) == {}
    kept = torch.load(tmp_path / "b.pt")
    assert (kept["p"].scale.item(), kept["t"].scale.item(), kept["t"].flag) == (1, 1, True)


def test_an_overflow_names_the_view_that_holds_it(tmp_path):
    flat = torch.tensor([1.0, 7e4, 1.0])
    with pytest.raises(ckptd.CkptdError, match="'b' holds 70000"):
        to_torch(save(dict(zip("abc", flat.split(1), strict=True)), tmp_path / "a.pt"), "float16")
