"""What `save_pretrained` writes in transformers, diffusers and PEFT.

A directory can hold its weights several ways at once. Only those that the stock loader would pick
are judged and mirrored.
"""

import json
import os
import re
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from ckptd.formats.description import Description, OtherFormat, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Mapping
from ckptd.layouts import filesystem, names
from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import dcp_safetensors, ranks, shard_index
from ckptd.layouts.save import Part, Save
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
_SAMPLES, _SAMPLE_ELEMENTS = 64, 1024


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
        return bool(is_shard or WEIGHTS.fullmatch(name) or _COMPANIONS.fullmatch(name))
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


def _check_weights(save: Save, folder: Folder, *, adapters: bool) -> bool:
    groups: dict[tuple[str, str], dict[_Way, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in (*folder.matching(INDEX), *folder.matching(WEIGHTS)):
        stem = match["stem"].removeprefix("pytorch_")
        if (stem == "adapter_model") == adapters:
            way = _Way(match["kind"] == "bin", match.re is INDEX or bool(match["shard"]))
            groups[stem, match["variant"] or match["late"] or ""][way].append(
                folder.prefix + match[0]
            )
    taken: set[str] = set()
    for (stem, variant), ways in groups.items():  # those with an index come first
        if all(way.is_sharded and taken.issuperset(paths) for way, paths in ways.items()):
            continue  # an index of another name has these shards
        index_first = stem == "diffusion_pytorch_model"  # transformers' order is the reverse
        picked, *others = sorted(
            ways,
            key=lambda w: (not _is_loadable(w, ways[w]), w.is_bin, w.is_sharded != index_first),
        )
        paths = ways[picked]
        files = shard_index.check(save, folder, paths) if picked.is_sharded else paths[:1]
        taken.update(files)
        descriptions = [description for path in files if (description := save.weights(path))]
        for way in others:
            passed_over = sorted(set(ways[way]) - set(files))
            _check_passed_over(save, files, descriptions, passed_over, way, picked)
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
    return bool(groups)


def _is_loadable(way: _Way, paths: list[str]) -> bool:
    return not way.is_sharded or paths[0].endswith(".json")


def _check_passed_over(
    save: Save,
    picked: list[str],
    descriptions: list[Description],
    paths: list[str],
    way: _Way,
    chosen: _Way,
) -> None:
    """Leave out the weights that loaders ignore, and report them if they are newer."""
    weights = [path for path in paths if not path.endswith(".json")]
    if picked and weights:
        stamps = [save.members[path].file.stamp for path in picked]
        newest = max(stamps, key=lambda stamp: stamp.mtime_ns)
        is_later = any(save.members[path].file.stamp.is_clearly_after(newest) for path in weights)
        # transformers deletes old shards when it saves one file, but not the other way round.
        left_behind = (
            way.is_sharded
            and not chosen.is_sharded
            and way.is_bin == chosen.is_bin
            and len(weights) < len(paths)
        )
        if (is_later or left_behind) and _values_differ(save, descriptions, weights):
            message = (
                f"Loaders pick {picked[0]}, but {weights[0]} is from a later save, with other "
                "values."
            )
            hint = "If the later save is the one that you want, delete the other."
            save.report("mixed_save", message, picked[0], hint=hint)
    if picked:
        save.ignore(paths, f"since they pick {picked[0]}")


def _values_differ(save: Save, descriptions: list[Description], paths: list[str]) -> bool:
    ours = {tensor.name: tensor for description in descriptions for tensor in description.tensors}

    def sample(tensor: Tensor) -> bytes:
        return next(save.arrays.blocks(tensor, _SAMPLE_ELEMENTS), b"")

    if any(finding.severity == "invalid" for d in descriptions for finding in d.findings):
        return False
    for path in paths:
        try:
            description = save.describe(path)
        except OtherFormat:
            continue
        if (
            description is None
            or save.members[path].refusal
            or any(f.severity == "invalid" for f in description.findings)
        ):
            continue
        common = [
            (t, ours[t.name])
            for t in description.tensors
            if t.name in ours and t.storage and ours[t.name].storage
        ]
        for theirs, mine in islice(common, 0, None, max(1, len(common) // _SAMPLES)):
            if theirs.shape != mine.shape or (
                theirs.dtype == mine.dtype and sample(theirs) != sample(mine)
            ):
                return True
    return False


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
