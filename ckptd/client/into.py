"""`Client.load_into`: updating a live model in place."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ckptd.client import load
from ckptd.client.devices import Devices
from ckptd.client.placement import Placement, is_narrower, require_fit
from ckptd.client.versions import Version
from ckptd.formats.arrays import Array
from ckptd.objects import build
from ckptd.objects.flatten import flatten
from ckptd.objects.outline import Outline
from ckptd.types.errors import Mismatch
from ckptd.types.text import listing

_BLOCK_ELEMENTS = 1 << 20
_WRAPPER = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")


def load_into(
    model: Any, version: Version, outline: Outline, *, strict: bool, low_memory: bool
) -> None:
    targets = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
    }
    saved = {
        k: a for k, a in flatten(outline.root).arrays.items() if not k.endswith("_extra_state")
    }
    pairs = _match(targets, saved, strict)
    if low_memory:
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        if copies := [key for key in pairs if id(targets[key]) not in own]:
            raise Mismatch(
                f"low_memory cannot reach these, as state_dict gives copies: {listing(copies)}."
            )
        placement = Placement(outline)
        for key, *_ in _tied(targets, pairs):
            load.add_array(placement, pairs[key], targets[key].detach())
        load.receive(version, placement)
        return
    memory = load.Loaded(version, outline, list(pairs.values()), Devices("cpu"), None)
    state = dict(zip(pairs, build.build(list(pairs.values()), memory), strict=True))
    for key in (key for key in state if is_narrower(targets[key].dtype, state[key].dtype)):
        for block in state[key].detach().reshape(-1).split(_BLOCK_ELEMENTS):
            require_fit(block, targets[key].dtype)
    for first, *others in _tied(targets, pairs):
        for other in others:
            if not (
                state[first].is_set_to(state[other]) or torch.equal(state[first], state[other])
            ):
                raise Mismatch(
                    f"The model ties {first} to {other}, but they differ in the checkpoint."
                )
    with torch.inference_mode(any(target.is_inference() for target in targets.values())):
        # Its own loading hooks may expect the model's version numbers.
        model.load_state_dict(_like(model.state_dict(), state), strict=False)


def _like(current: Any, state: dict[str, Any]) -> Any:
    current.clear()
    current.update(state)
    return current


def _tied(targets: dict[str, Any], keys: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        t = targets[key]
        groups[(t.device, t.data_ptr(), t.shape, t.stride()) if t.numel() else key].append(key)
    return list(groups.values())


def _match(targets: dict[str, Any], saved: dict[str, Array], strict: bool) -> dict[str, Array]:
    """The saved array for each of the model's keys. Raises unless all of them can be copied."""
    if odd := [key for key, t in targets.items() if t.is_meta or not _is_plain(t)]:
        raise Mismatch(f"These are not plain tensors in memory, so use load: {listing(odd)}.")
    if packed := [key for key in saved if "_packed_params" in key]:
        raise Mismatch(
            f"Quantized modules cannot be updated in place, so use load: {listing(packed, 2)}."
        )
    bare = {_WRAPPER.sub("", key): key for key in saved if key not in targets}
    sources = {key: key if key in saved else bare.get(_WRAPPER.sub("", key)) for key in targets}
    pairs = {key: saved[source] for key, source in sources.items() if source is not None}
    missing = [keys[0] for keys in _tied(targets, targets) if not pairs.keys() & keys]
    unexpected = sorted(saved.keys() - sources.values())
    problems = [
        f"{key} is {list(array.shape)} in the checkpoint and {list(targets[key].shape)} in the "
        "model"
        for key, array in pairs.items()
        if array.shape != tuple(targets[key].shape)
    ]
    problems += [
        f"{key} is complex only in the checkpoint"
        for key, array in pairs.items()
        if "complex" in array.dtype and not targets[key].is_complex()
    ]
    problems = [listing(problems, 3)] if problems else []
    if strict or not pairs:
        problems += [f"the checkpoint lacks {listing(missing)}"] if missing else []
        problems += [f"the model lacks {listing(unexpected)}"] if unexpected else []
    if problems:
        advice = _advice(missing, unexpected) if not pairs else ""
        raise Mismatch(f"The checkpoint does not fit the model: {'; '.join(problems)}.{advice}")
    return pairs


def _is_plain(tensor: Any) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and type(tensor.data) is torch.Tensor


def _advice(missing: list[str], unexpected: list[str]) -> str:
    suffix = "." + _WRAPPER.sub("", missing[0]) if missing else None
    bare = (_WRAPPER.sub("", key) for key in unexpected)
    prefix = next(
        (key.removesuffix(suffix) for key in bare if suffix and key.endswith(suffix)), None
    )
    return f" Try select={prefix.replace('.', '/')!r}." if prefix else ""
