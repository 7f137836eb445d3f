"""Which device is current when the ring calls CUDA, with a stand-in for it."""

import contextlib
from unittest.mock import Mock

import torch

from ckptd.client.loading.placement import Ring


def test_nothing_is_done_on_gpu_0_for_another_device(monkeypatch):
    current, contexts, empty = ["cuda:0"], [], torch.empty

    @contextlib.contextmanager
    def device(wanted):
        current.append(wanted)
        yield
        current.pop()

    @contextlib.contextmanager
    def stream(_):
        yield
        contexts.append(current[-1])  # torch goes back to the stream of the device that was current

    def pinned(*shape, pin_memory, **options):
        contexts.append(current[-1])
        return empty(*shape, **options)

    for name, stand_in in {"device": device, "stream": stream, "Stream": Mock()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", pinned)
    with Ring("cuda:1", after=Mock()).staged(memoryview(b"ab")) as staged:
        assert staged.tolist() == [97, 98]
    assert contexts == ["cuda:1", "cuda:1"] and current == ["cuda:0"]
