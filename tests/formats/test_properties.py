"""Generated checkpoints, cut and flipped at generated places."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loaders import assert_mirrors, convert
from saves import FORMATS, TORCH_FORMATS, codes, flip, record_range, save

import ckptd

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
DEVICES = st.sampled_from(["cpu", "cuda", "cuda:0", "cuda:15", "mps"])
KEYS = st.text(max_size=6).filter(lambda key: "\0" not in key)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 40), max_size=2))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    return (torch.rand(shape, generator=generator) * 9 + 1).to(draw(st.sampled_from(DTYPES)))


LEAVES = tensors() | DEVICES | DEVICES.map(torch.device) | st.integers() | st.floats() | st.none()
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@st.composite
def checkpoints(draw, formats=FORMATS):
    """A function that writes the checkpoint to a path."""
    format = draw(st.sampled_from(formats))
    state = {"first": draw(tensors()), **draw(st.dictionaries(KEYS, tensors(), max_size=3))}
    if format != "safetensors":
        state["rest"] = draw(TREES)
    device, protocol = draw(DEVICES), draw(st.integers(1, 5))
    return lambda path: save(state, path, format, device, protocol)


@given(checkpoints())
def test_a_whole_file_is_valid_and_its_mirror_is_right(tmp_path, write):
    source = write(tmp_path / "a.pt")
    assert convert(str(source), str(tmp_path / "mirror")).status == "valid"
    assert_mirrors(tmp_path / "mirror", source)


@settings(max_examples=300)
@given(checkpoints(), st.data())
def test_no_cut_file_is_valid(tmp_path, write, data):
    path = write(tmp_path / "a.pt")
    whole = path.read_bytes()
    lost = data.draw(st.integers(1, len(whole)) | st.integers(1, min(200, len(whole))))
    path.write_bytes(whole[:-lost])
    assert ckptd.check(path).status == "invalid"


def test_every_cut_of_a_small_file_is_called_truncated(tmp_path):
    for format in FORMATS:
        path = save({"w": torch.ones(3), "b": torch.ones(2)}, tmp_path / "a.pt", format)
        whole = path.read_bytes()
        for size in range(1, len(whole)):
            path.write_bytes(whole[:size])
            assert codes(ckptd.check(path)) == {"truncated"}, (format, size)


@settings(max_examples=200)
@given(checkpoints(["torch-zip"]), st.integers(1, 255), st.data())
def test_no_zip_with_a_changed_tensor_byte_is_valid(tmp_path, write, mask, data):
    path = write(tmp_path / "a.pt")
    start, size = record_range(path, "data/0")
    report = ckptd.check(flip(path, start + data.draw(st.integers(0, size - 1)), mask))
    assert (report.status, report.findings[0].code) == ("invalid", "checksum_mismatch")


@pytest.mark.slow
@settings(max_examples=300)
@given(checkpoints(["torch-zip"]), st.integers(1, 255), st.data())
def test_a_zip_that_is_valid_after_any_flip_still_mirrors_the_original(tmp_path, write, mask, data):
    original, path = write(tmp_path / "original.pt"), write(tmp_path / "a.pt")
    flip(path, data.draw(st.integers(0, path.stat().st_size - 1)), mask)
    status = convert(str(path), str(tmp_path / "mirror")).status
    assert status in ("valid", "invalid")
    if status == "valid":
        assert_mirrors(tmp_path / "mirror", original)


@pytest.mark.slow
@settings(max_examples=300)
@given(checkpoints([TORCH_FORMATS[1], "safetensors"]), st.integers(1, 255), st.data())
def test_a_flip_in_a_file_without_checksums_always_gets_a_verdict(tmp_path, write, mask, data):
    path = write(tmp_path / "a.pt")
    flip(path, data.draw(st.integers(0, min(600, path.stat().st_size - 1))), mask)
    assert convert(str(path), str(tmp_path / "mirror")).status in ("valid", "suspect", "invalid")
