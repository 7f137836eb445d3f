"""`Client.load_into`: updating a live model in place."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ckptd.client import export
from ckptd.client.loading import load
from ckptd.client.loading.load import Devices
from ckptd.client.loading.placement import Placement, is_narrower, require_fit
from ckptd.client.versions import Version, outline_of
from ckptd.formats.arrays import Array
from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.models import companions, conversions, live, weights
from ckptd.models.conversions import State
from ckptd.models.live import Update
from ckptd.objects import build, values
from ckptd.objects.flatten import dotted, extras, flatten
from ckptd.objects.outline import Outline
from ckptd.types.errors import Mismatch
from ckptd.types.inert import Inert
from ckptd.types.text import listing, printable

_BLOCK_ELEMENTS = 1 << 20
_EXTRA_STATE = "_extra_state"

log = logging.getLogger("ckptd")


def load_into(
    model: Any, version: Version, select: str | None, *, strict: bool, low_memory: bool
) -> None:
    """Copy a version's tensors into the model, once they are known to fit it.

    For a transformers or PEFT model, the version must have been resolved with its chunks.
    """
    outline = outline_of(version, select)
    root = outline.root
    if live.library_model(model) is not None and version.manifest.is_directory:
        root = weights.own_weights(root, (file.path for file in version.manifest.files))
    beyond = {dotted(each.name): each for each in extras(root) if _EXTRA_STATE not in each.name}
    saved = {
        key: array
        for key, array in flatten(root).arrays.items()
        if _EXTRA_STATE not in key and key not in beyond
    }
    hollow = {key: conversions.meta(array.dtype, array.shape) for key, array in saved.items()}
    update = live.update_of(model, hollow, partial(_config, version, select), beyond, strict=strict)
    states = _extra_states(model, version, outline, root)
    if opaque := [key for key, (_, state) in states.items() if _is_opaque(state)]:
        why = f"{listing(opaque)} may be a pickle, which the module would run"
        if strict:
            raise Mismatch(f"{why}. strict=False leaves it as it is.")
        update.warnings.append(f"{why}, so it is left as it was.")
    if low_memory:
        _chunk_by_chunk(model, update, version, outline, saved)
    else:
        _all_at_once(model, update, version, outline, saved)
    for key, (module, state) in states.items():
        if key not in opaque:
            module.set_extra_state(state)
    update.finish()
    for warning in update.warnings:
        log.warning("%s", printable(f"{version.report.name}: {warning}"))


def _config(version: Version, select: str | None, name: str) -> dict[str, Any]:
    """Read a JSON file of the save, or return an empty dict if there is none.

    A second adapter, or a part of a pipeline, has its config in the folder that selects it.
    """
    paths = {file.path for file in version.manifest.files if version.manifest.is_directory}
    for path in (f"{(select or '').strip('/.')}/{name}", name):
        if path in paths:
            return companions.parsed({path: export.read_files(version, [path])[0]}, path)
    return {}


def _extra_states(
    model: Any, version: Version, outline: Outline, root: Any
) -> dict[str, tuple[Any, Any]]:
    """Receive what the save has for modules' `set_extra_state`. Returns each with its module."""
    modules = {
        weights.unwrapped(f"{name}.{_EXTRA_STATE}".removeprefix(".")): module
        for name, module in model.named_modules()
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state
    }
    visits = tree.walk(root, is_value=values.is_value) if modules else ()
    nodes = {
        key: node
        for name, node, *_ in visits
        if (key := weights.unwrapped(dotted(name))) in modules and node is not None
    }
    if not nodes:
        return {}
    held = tree.walk(list(nodes.values()))
    wanted = [array for _, node, arrays, _ in held for array in arrays or [node]]
    memory = load.LoadedArrays(version, outline, wanted, Devices("cpu"), None)
    states = {key: (modules[key], build.build(node, memory)) for key, node in nodes.items()}
    return {key: pair for key, pair in states.items() if not _has_already(*pair)}


def _has_already(module: Any, state: Any) -> bool:
    own = module.get_extra_state() if isinstance(state, torch.Tensor) else None
    return isinstance(own, torch.Tensor) and torch.equal(own.cpu(), state)


def _is_opaque(state: Any) -> bool:
    """Whether it holds bytes or an unknown object. Transformer Engine unpickles such a state."""
    return any(
        isinstance(leaf, Inert | bytes | bytearray)
        or (isinstance(leaf, torch.Tensor) and leaf.dtype == torch.uint8 and leaf.numel() > 0)
        for leaf in tree_leaves(state)
    )


def _all_at_once(
    model: Any, update: Update, version: Version, outline: Outline, saved: dict[str, Array]
) -> None:
    """Receive and convert every tensor first, and only then change the model."""
    targets, groups = update.targets, update.conversion.groups
    wanted = set(update.pairs.values())
    renamed = {new: old for new, old in update.conversion.renamed.items() if new in wanted}
    sources = [*renamed.values(), *(key for group in groups for key in group.sources)]
    arrived = _received(version, outline, saved, sources)
    results = {new: arrived.pop(old) for new, old in renamed.items()}
    for group in groups:  # each one's sources are freed as it goes
        results |= group.convert({key: arrived.pop(key) for key in group.sources})
    state = {key: results[source] for key, source in update.pairs.items()}
    _require_fit(targets, state)
    _require_tied(live.tied(targets, state), state)
    with torch.inference_mode(any(target.is_inference() for target in targets.values())):
        # Its own loading hooks may expect the model's version numbers.
        model.load_state_dict(_like(model.state_dict(), state), strict=False)


def _chunk_by_chunk(
    model: Any, update: Update, version: Version, outline: Outline, saved: dict[str, Array]
) -> None:
    """Write each chunk into the model as it arrives, and each converted group in turn."""
    targets, pairs, renamed = update.targets, update.pairs, update.conversion.renamed
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    if copies := [key for key in pairs if id(targets[key]) not in own]:
        raise Mismatch(
            f"low_memory cannot reach these, as state_dict gives copies: {listing(copies)}."
        )
    placement = Placement(outline)
    for key, *others in live.tied(targets, (key for key in pairs if pairs[key] in renamed)):
        sources = {each: renamed[pairs[each]] for each in (key, *others)}
        if len({_place(saved[source]) for source in sources.values()}) > 1:
            arrived = _received(version, outline, saved, sources.values())
            _require_tied([list(sources)], {k: arrived[source] for k, source in sources.items()})
            del arrived
        load.add_array(placement, saved[renamed[pairs[key]]], targets[key].detach())
    load.receive(version, placement)
    for group in update.conversion.groups:
        results = group.convert(_received(version, outline, saved, group.sources))
        state = {key: results[source] for key, source in pairs.items() if source in results}
        _require_fit(targets, state)
        with torch.inference_mode():
            for key in state:
                targets[key].copy_(state[key])
        del results, state


def _place(array: Array) -> object:
    """Return a value that two arrays share only if they are the same elements of a save."""
    return (
        (array.storage, array.offset_bytes, array.strides) if isinstance(array, Tensor) else array
    )


def _require_tied(groups: list[list[str]], state: State) -> None:
    for first, *others in groups:
        for other in others:
            if not (
                state[first].is_set_to(state[other]) or torch.equal(state[first], state[other])
            ):
                raise Mismatch(
                    f"The model ties {first} to {other}, but they differ in the checkpoint."
                )


def _received(
    version: Version, outline: Outline, saved: dict[str, Array], keys: Iterable[str]
) -> State:
    wanted = {key: saved[key] for key in keys}
    memory = load.LoadedArrays(version, outline, list(wanted.values()), Devices("cpu"), None)
    tensors = build.build(list(wanted.values()), memory)
    return {key: tensor.detach() for key, tensor in zip(wanted, tensors, strict=True)}


def _require_fit(targets: State, state: State) -> None:
    for key in (key for key in state if is_narrower(targets[key].dtype, state[key].dtype)):
        for block in state[key].reshape(-1).split(_BLOCK_ELEMENTS):
            require_fit(block, targets[key].dtype)


def _like(current: Any, state: State) -> Any:
    """Refill a state dict with this state, which keeps its class and its `_metadata`."""
    current.clear()
    current.update(state)
    return current
