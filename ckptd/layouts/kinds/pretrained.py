"""What `save_pretrained` writes in transformers, diffusers and PEFT.

A directory can hold its weights several ways at once. Only those that the stock loader would pick
are judged and mirrored.
"""

import contextlib
import json
import os
import re
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np

from ckptd.formats.arrays import to_numbers
from ckptd.formats.description import OtherFormat, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.layouts import filesystem, names, side_files
from ckptd.layouts.checkpoint import File
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import dcp_safetensors, ranks, shard_index
from ckptd.layouts.save import Part, Save
from ckptd.types.stamp import Stamp
from ckptd.types.text import listing

_STEM = r"(?P<stem>model|pytorch_model|diffusion_pytorch_model|adapter_model)"
_VARIANT = r"(\.(?!safetensors|bin\b|index)(?P<variant>[a-z]\w*))?"
WEIGHTS = re.compile(
    rf"{_STEM}{_VARIANT}(?P<shard>-\d+-of-\d+)?(\.(?P<late>[a-z]\w*))?\.(?P<kind>safetensors|bin)"
)
INDEX = re.compile(
    rf"(?P<stem>[\w-]+){_VARIANT}\.(?P<kind>safetensors|bin)\.index(\.(?P<late>\w+))?\.json"
)
_COMPANIONS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|pth)|\d+_[A-Z]\w+|additional_chat_templates"
)
_NO_WEIGHTS = re.compile(r"\..*|.*\.(json|txt|model|md|jinja|py)")
_TEMPORARY = re.compile(r"\.tmp\w{6}")
_SAVED_BY_A_LIBRARY = re.compile(rb'"(transformers_version|_diffusers_version)"')
_PEFT_KEYS = {"peft_type", "base_model_name_or_path", "target_modules", "r"}
_MAY_BE_EMPTY = re.compile(r"(^|\.)(bias|_\w+|\w*(dummy|buffer|cache|mask|index|indices)\w*)$")
_SAMPLES, _SAMPLE_ELEMENTS = 1024, 1024
_TWINS, _DEEPEST_PREFIX = 8, 3
_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 0}
_PRECISIONS = ("fp16", "bf16", "fp32")  # variants that hold the same model
_TRAINER_STATE = "trainer_state.json"
_DELETE = "If the later save is the one that you want, delete the other."


class _Way(NamedTuple):
    """One way of storing the weights."""

    is_bin: bool
    is_sharded: bool


def is_adapter(folder: Folder) -> bool:
    if any(match["stem"] == "adapter_model" for match in folder.matching(WEIGHTS)):
        return True
    return "adapter_config.json" in folder.files and not _is_anothers(folder)


def _is_anothers(folder: Folder) -> bool:
    """Whether `adapter_config.json` is not PEFT's.

    mlx-lm, among others, gives its own settings the name of PEFT's config.
    """
    try:
        config = json.loads(folder.head("adapter_config.json"))
    except (ValueError, RecursionError):
        return "adapters.safetensors" in folder.files
    return type(config) is dict and bool(config) and not config.keys() & _PEFT_KEYS


def is_model(folder: Folder) -> bool:
    weights = [match for match in folder.matching(WEIGHTS) if match["stem"] != "adapter_model"]
    if folder.has(INDEX) or any(match["shard"] for match in weights):
        return not dcp_safetensors.claims(folder)
    if weights:
        in_a_checkpoint = folder.prefix or re.fullmatch(r"checkpoint[-_]\d+", folder.name)
        return bool(
            folder.files & {"config.json", "training_args.bin", "optimizer.bin"}
            or in_a_checkpoint
            or (folder.has(_COMPANIONS) and "scheduler.pt" in folder.files)
        )
    return not folder.prefix and _has_only_begun(folder)


def _has_only_begun(folder: Folder) -> bool:
    """Whether it is a save that has its config, which is written first, and no weights.

    A config is often kept alone, so there must be more signs.
    """
    if (
        "config.json" not in folder.files
        or folder.subdirectories
        or folder.name == ranks.CONFIGS
        or not all(map(_NO_WEIGHTS.fullmatch, folder.files))
    ):
        return False
    signs = folder.is_step or folder.has(_TEMPORARY) or "generation_config.json" in folder.files
    return signs and _SAVED_BY_A_LIBRARY.search(folder.head("config.json")) is not None


def owns(folder: Folder, name: str) -> bool:
    if name in folder.files:
        is_shard = name.endswith((".safetensors", ".bin")) and folder.has(INDEX)
        return is_shard or any(each.fullmatch(name) for each in (WEIGHTS, INDEX, _COMPANIONS))
    if "adapter_config.json" in folder.files and not re.search(r"best|final|last", name):
        # The subdirectory may hold a named adapter.
        config, arguments = (
            filesystem.exists(folder.fs, os.path.join(folder.path, name, f))
            for f in ("adapter_config.json", "training_args.bin")
        )
        return config and not arguments and not names.parse(name).is_step_directory
    return _COMPANIONS.fullmatch(name) is not None


def check_adapter(save: Save, folder: Folder) -> None:
    save.require(folder.prefix + "adapter_config.json", "PEFT writes it last")
    if not _check_weights(save, folder, adapters=True):
        save.require(folder.prefix + "adapter_model.safetensors", "the adapter has no weights")


def check_model(save: Save, folder: Folder) -> None:
    if not _check_weights(save, folder, adapters=False):
        save.require(folder.prefix + "model.safetensors", "there is a config, but no weights")
    elif folder.files & {"config.json", _TRAINER_STATE} and "adapter_config.json" in folder.files:
        _check_adapter_beside(save, folder)


def _check_adapter_beside(save: Save, folder: Folder) -> None:
    """Report an adapter and a whole model that are of different saves.

    transformers puts the adapter on the model beside it, whichever its config names as the base.
    """
    found = [(m, save.members.get(folder.prefix + m[0])) for m in folder.matching(WEIGHTS)]
    plain = [(m["stem"], f.file) for m, f in found if f and not (m["variant"] or m["late"])]
    adapters = [file for stem, file in plain if stem == "adapter_model"]
    models = [file for stem, file in plain if stem in ("model", "pytorch_model")]
    if not (adapters and models):
        return
    adapter, model = adapters[0], max(models, key=lambda file: file.stamp.mtime_ns)
    gap_ns = model.stamp.mtime_ns - adapter.stamp.mtime_ns
    if abs(gap_ns) <= save.checkpoint.stamp.copy_ns:  # saved, or copied, together
        return
    base = (save.json(folder.prefix + "adapter_config.json") or {}).get("base_model_name_or_path")
    base = base if type(base) is str else ""
    if base and _is_a_copy_of(base, model):
        return
    if gap_ns > 0:
        stale, message = adapter, "Loaders put {}, which is from an earlier save, on top of {}."
    elif base and os.path.basename(os.path.normpath(base)) in (folder.name, "."):
        return  # it was trained on this very model
    else:
        stale, message = model, "Loaders take {}, which is from an earlier save, as the base of {}."
    other = model if stale is adapter else adapter
    save.report("mixed_save", message.format(stale.path, other.path), stale.path, hint=_DELETE)


def _is_a_copy_of(base: str, model: File) -> bool:
    """Whether a model was linked or copied here, with its times, from the adapter's base."""
    if os.path.islink(model.location):
        return True
    with contextlib.suppress(OSError, ValueError):
        theirs = Stamp.of(os.stat(path := os.path.join(base, os.path.basename(model.path))))
        is_itself = os.path.realpath(path) == os.path.realpath(model.location)
        return theirs[1:3] == model.stamp[1:3] and not is_itself
    return False


def _check_weights(save: Save, folder: Folder, *, adapters: bool) -> bool:
    groups: dict[tuple[str, str], dict[_Way, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in (*folder.matching(INDEX), *folder.matching(WEIGHTS)):
        stem = match["stem"].removeprefix("pytorch_")
        if (stem == "adapter_model") == adapters:
            way = _Way(match["kind"] == "bin", match.re is INDEX or bool(match["shard"]))
            groups[stem, match["variant"] or match["late"] or ""][way].append(
                folder.prefix + match[0]
            )
    config = folder.head("config.json") if "config.json" in folder.files else b""
    named = {folder.prefix + name.decode() for name in side_files.NAMES_WEIGHTS.findall(config)}
    taken: set[str] = set()
    picks: dict[tuple[str, str], list[str]] = {}
    for (stem, variant), ways in groups.items():  # those with an index come first
        if all(way.is_sharded and taken.issuperset(paths) for way, paths in ways.items()):
            continue  # an index of another name has these shards
        index_first = stem == "diffusion_pytorch_model"  # transformers' order is the reverse
        usual_order = sorted(
            ways,
            key=lambda w: (not _is_loadable(w, ways[w]), w.is_bin, w.is_sharded != index_first),
        )
        picked, *others = sorted(usual_order, key=lambda w: ways[w][0] not in named)
        paths = ways[picked]
        files = shard_index.check(save, folder, paths) if picked.is_sharded else paths[:1]
        taken.update(files)
        descriptions = [description for path in files if (description := save.weights(path))]
        for way in others:
            passed_over = sorted(set(ways[way]) - set(files))
            _check_passed_over(save, folder, files, passed_over, way, picked)
        picks[stem, variant] = files
        for path in files:
            _check_placeholders(save, path)

        steps = folder.steps or ("model",)
        if (
            variant
            or steps in save.parts
            or stem not in ("model", "adapter_model", "diffusion_pytorch_model")
        ):
            steps = (*folder.steps, f"{stem}.{variant}".rstrip("."))
        entries = (entry for d in descriptions for entry in tree.entries(d.root))
        pairs = ((tree.unescape_key(key or ""), node) for key, node in entries)
        root = descriptions[0].root if len(descriptions) == 1 else Mapping.of(pairs)
        save.parts[steps] = Part(root, [save.members[path] for path in files])
    for (stem, variant), files in picks.items():
        usual = picks.get((stem, ""), [])
        if variant in _PRECISIONS and _is_later(save, files, usual):
            _report_if_different(save, usual, files)
    return bool(groups)


def _is_loadable(way: _Way, paths: list[str]) -> bool:
    return not way.is_sharded or paths[0].endswith(".json")


def _check_passed_over(
    save: Save, folder: Folder, picked: list[str], paths: list[str], way: _Way, chosen: _Way
) -> None:
    """Leave out the weights that loaders ignore, and report them if they are newer."""
    if not picked:
        return
    weights = [path for path in paths if not path.endswith(".json")]
    # transformers deletes old shards when it saves one file, but not the other way round.
    left_behind = (
        way == (chosen.is_bin, True)
        and not chosen.is_sharded
        and 0 < len(weights) < len(paths)
        and not _is_later(save, picked, weights)
    )
    if left_behind or _is_later(save, weights, picked):
        _report_if_different(save, picked, weights)
    elif _TRAINER_STATE in folder.files and chosen.is_sharded and not way.is_sharded:
        _report_if_different(save, weights, picked)  # to resume, the Trainer takes any single file
    save.ignore(paths, f"since they pick {picked[0]}")


def _is_later(save: Save, paths: list[str], others: list[str]) -> bool:
    """Whether the ones were written after the others, by more than a copy of all could explain."""
    if not (paths and others):
        return False
    ours, theirs = (max(save.members[p].file.stamp.mtime_ns for p in ps) for ps in (paths, others))
    stamps = [save.members[path].file.stamp for path in paths]
    return ours - theirs > stamps[0]._replace(size_bytes=sum(s.size_bytes for s in stamps)).copy_ns


def _report_if_different(save: Save, picked: list[str], later: list[str]) -> None:
    ours, theirs = _sound_tensors(save, picked), _sound_tensors(save, later)
    if common := _paired(ours, theirs) or _paired(theirs, ours):
        pairs = islice(common, 0, None, max(1, len(common) // _SAMPLES))
        differ = any(_differ(save, *pair) for pair in pairs)
    else:  # a conversion may rename everything, but some of the values stay
        fewer, more = sorted((ours.values(), theirs.values()), key=len)
        largest = sorted(fewer, key=lambda tensor: tensor.elements)[-_TWINS:]
        alike = ((a, b) for a in largest for b in more if a.shape == b.shape)
        differ = bool(fewer) and all(_differ(save, *pair) for pair in alike)
    if differ:
        message = (
            f"Loaders pick {picked[0]}, but {later[0]} is from a later save, with other values."
        )
        save.report("mixed_save", message, picked[0], hint=_DELETE)


def _paired(some: dict[str, Tensor], others: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The tensors of one name, or else those whose names differ by a prefix such as `module.`."""
    for depth in range(_DEEPEST_PREFIX + 1):
        short = {name.split(".", depth)[-1]: tensor for name, tensor in some.items()}
        pairs = [(tensor, others[name]) for name, tensor in short.items() if name in others]
        if pairs and len(short) == len(some):
            return pairs
    return []


def _sound_tensors(save: Save, paths: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        with contextlib.suppress(OtherFormat):
            description = save.describe(path)
            if description is None or save.members[path].refusal:
                continue
            if all(finding.severity != "invalid" for finding in description.findings):
                tensors |= {tensor.name: tensor for tensor in description.tensors if tensor.storage}
    return tensors


def _differ(save: Save, a: Tensor, b: Tensor) -> bool:
    """Whether two tensors begin with other values than a change of dtype could give."""
    if a.shape != b.shape:
        return True
    ours, theirs = (next(save.arrays.blocks(each, _SAMPLE_ELEMENTS), b"") for each in (a, b))
    if a.dtype == b.dtype or not {a.dtype, b.dtype} <= _ROUNDING.keys():
        return a.dtype == b.dtype and ours != theirs
    x, y = to_numbers(ours, a.dtype), to_numbers(theirs, b.dtype)
    rounding = max(_ROUNDING[a.dtype], _ROUNDING[b.dtype])
    with np.errstate(all="ignore"):  # float16 has no large numbers, and few small ones
        return bool(np.any(np.isfinite(x - y) & ~np.isclose(x, y, rtol=rounding, atol=1e-7)))


def _check_placeholders(save: Save, path: str) -> None:
    member = save.members[path]
    if member.description is None or member.refusal:
        return
    tensors = member.description.tensors
    hollow = _hollow(tensors)
    if not tensors:
        save.report("no_weights", f"{path} holds no tensors.", path)
    elif hollow:
        message = f"In {path}, {listing(hollow, 3)} have shape [0] or are on the meta device."
        save.report("no_weights", message, path, tensor=hollow[0])


def _hollow(tensors: list[Tensor]) -> list[str]:
    """Name the placeholders, unless they are only empty buffers that a healthy model may have.

    e3nn gives a module that has no weights of its own an empty `weight`, beside its `output_mask`.
    """
    e3nn = {t.name.rpartition(".")[0] for t in tensors if t.name.endswith("output_mask")}
    hollow = [
        t
        for t in tensors
        if t.is_placeholder
        and not t.name.endswith("_extra_state")
        and not (t.storage and t.name.rpartition(".")[0] in e3nn)
    ]
    is_lost = any(t.storage is None or not _MAY_BE_EMPTY.search(t.name) for t in hollow)
    return [t.name for t in hollow] if is_lost or 2 * len(hollow) > len(tensors) else []
