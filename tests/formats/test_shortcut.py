"""Running a tensor's opcodes as one gives what running each of them gives."""

import dataclasses
import io
import random
import zipfile
from unittest import mock

import pytest
import torch

from ckptd.formats import limits
from ckptd.formats.pickles import machine, shortcut
from ckptd.formats.pickles.nodes import Text


def pickled(device_of):
    """The tensors come after enough other objects that their places in the memo are long."""
    zeros = torch.zeros
    tensors = [zeros(70_000)[300:], zeros(2, 3).t(), zeros(()), zeros(1, 2, 1, 2, 1), zeros(0)]
    tensors += [zeros(116, requires_grad=True), zeros(70_000)[66_000:], zeros(300).half()[:1]]
    state = [torch.zeros(1), [[] for _ in range(260)], torch.zeros(1).half(), *tensors]
    state.append({key: zeros(3) for key in ("a", "b.c", "cuda", "", "é", "7", "r" * 114)})
    with mock.patch("torch.serialization.location_tag", device_of):
        torch.save(state, file := io.BytesIO())
    return zipfile.ZipFile(file).read("archive/data.pkl")


def plain(node, seen):
    """Nodes are never compared, so this spells them out, with which of them are one object."""
    if type(node) is Text:
        return str(node), node.start, node.end, node.literal and node.literal.start
    if dataclasses.is_dataclass(node) or type(node) is list:
        if id(node) in seen:
            return seen[id(node)]
        seen[id(node)] = len(seen)
    if dataclasses.is_dataclass(node):
        return [plain(getattr(node, field.name), seen) for field in dataclasses.fields(node)]
    return [plain(item, seen) for item in node] if type(node) in (list, tuple) else repr(node)


def outcome(data):
    run, fault = machine._Machine(data, 0, limits.OBJECT_BYTES), None
    try:
        run.run()
    except machine.BadPickle as error:
        fault = str(error), error.offset, error.due
    return fault, run.room_bytes, plain([run.out, run.stack, run.memo, [*run.far_memo.items()]], {})


@pytest.mark.parametrize(
    "device_of",
    [
        pytest.param(lambda _: "cpu", marks=pytest.mark.slow),
        lambda storage: f"cuda:{len(storage) % 2}",
    ],
)
def test_the_shortcut_changes_nothing_even_in_a_damaged_pickle(device_of):
    sound, chance = pickled(device_of), random.Random(0)
    with mock.patch.object(shortcut, "Persistent", wraps=shortcut.Persistent) as built:
        assert outcome(sound)[0] is None
    assert built.call_count >= 15

    cases = [sound]
    for _ in range(500):
        data, at = bytearray(sound), chance.randrange(len(sound) - 1400, len(sound))
        data[at] = chance.choice([data[at] ^ 1, (data[at] + 7) % 256, *b"\0\1(t\x85\x86)hjKM"])
        cases.append(bytes(data))
    fast = list(map(outcome, cases))
    with mock.patch.object(shortcut, "build_tensors", lambda *given: given[-2:]):
        assert fast == list(map(outcome, cases))
