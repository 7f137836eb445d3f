"""What a fetch may replace."""

import errno
import os
import tempfile

import pytest
import torch
from daemons import cli
from directories import contents, pretrained
from loaders import assert_same
from safetensors.torch import load_file
from saves import cut, diverged, save, weights

import ckptd


def test_a_trainers_own_save_is_replaced_only_by_force(run):
    good = run.client.wait(save(weights(), run / "step-1.pt"))
    run.client.wait(bad := save(diverged(), run / "step-2.pt"))
    data = bad.read_bytes()
    for options in ({}, {"to": "torch"}):
        with pytest.raises(ckptd.CkptdError, match="--force"):
            run.client.fetch(good.name, bad, **options)
    run.client.fetch(good.name, run / "fetched.tmp/step-1.pt")  # as the page offers
    assert bad.read_bytes() == data and run.metric("alarm") == 1
    assert sorted(os.listdir(run.path)) == ["fetched.tmp", "step-1.pt", "step-2.pt"]
    assert cli("fetch", good.name, bad, "--force", "--server", run.daemon.grpc).returncode == 0
    assert_same(torch.load(bad), weights())


def test_a_save_that_is_the_same_stays_the_trainers(run):
    first, second = (run.client.wait(save(weights(n), run / f"step-{n}.pt")) for n in (1, 2))
    before = (run / "step-1.pt").stat()
    assert run.client.fetch(first.name, run / "step-1.pt").stat().st_ino == before.st_ino
    with pytest.raises(ckptd.CkptdError, match="--force"):
        run.client.fetch(second.name, run / "step-1.pt")


def test_a_directory_with_the_same_names_is_no_earlier_fetch(run, tmp_path):
    pretrained(run / "step-1", 1)
    name = run.client.wait(run / "step-1").name
    pretrained(own := tmp_path / "own", 2)
    before = {path: (own / path).read_bytes() for path in contents(own)}
    with pytest.raises(ckptd.CkptdError, match="--force"):
        run.client.fetch(name, own)
    assert before == {path: (own / path).read_bytes() for path in contents(own)}
    (own / "notes").touch()
    with pytest.raises(ckptd.CkptdError, match="other things"):
        run.client.fetch(name, own, force=True)


@pytest.mark.parametrize("has_attributes", [True, False])
def test_an_earlier_fetch_is_replaced_until_it_is_written_to(
    run, tmp_path, monkeypatch, has_attributes
):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if not has_attributes:
        monkeypatch.setattr(os, "setxattr", refuse)
    with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
        dest = tmp_path / file.name
    for step, options in enumerate([{}, {"to": "torch"}, {}]):
        run.client.wait(save(weights(step), run / f"step-{step}.pt"))
        assert_same(dict(torch.load(run.client.fetch(run.name, dest, **options))), weights(step))
    with pytest.raises(ckptd.CkptdError, match="--force"):
        run.client.fetch(run.name, cut(dest))


def test_the_extension_safetensors_gives_that_format(run, tmp_path):
    run.client.wait(save(weights(), run / "step-1.pt"))
    fetched = run.client.fetch(run.name, tmp_path / "model.safetensors")
    assert_same(dict(sorted(load_file(fetched).items())), dict(sorted(weights().items())))
