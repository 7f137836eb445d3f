"""`--to pretrained`: from any save, a directory that `from_pretrained`, vLLM and SGLang open.

`plan` settles every name, shape and file from the save's structure alone, so a save that does not
fit is refused before its weights are read. `write` then streams them, and checks what it wrote.
"""

import json
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from ckptd.formats.arrays import Arrays
from ckptd.models import companions, locating, shards, zero
from ckptd.models.companions import ADAPTER_CONFIG, CONFIG, Companions, Read
from ckptd.models.shards import Shards
from ckptd.models.weights import has_weight_files, own_weights, stored_in, unwrapped
from ckptd.objects.flatten import Extra, Weight, dotted, extras, require_no_loss
from ckptd.objects.options import Options
from ckptd.system import optional
from ckptd.system.durable import sync_file, sync_tree
from ckptd.types.errors import BadCheckpoint, CkptdError, Mismatch
from ckptd.types.report import SERVABLE
from ckptd.types.text import listing
from ckptd.verify.offline import check

_VALUE_HEAD = re.compile(r"(v|value)_head\.")  # only training reads it
_SENTENCE_FILES = re.compile(
    r"(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_\w+/[^/]+"
)


@dataclass
class Plan:
    """Everything that a directory will hold."""

    files: dict[str, bytes]
    shards: Shards = field(default_factory=dict)
    tied: list[tuple[str, Weight, Weight]] = field(default_factory=list)  # which must be equal
    notes: list[str] = field(default_factory=list)  # for the user
    lost: dict[str, str] = field(default_factory=dict)  # what the model would lack, by key
    merge: Options | None = None  # then all else is the adapter, of which `write` makes the model

    @property
    def weights(self) -> list[Weight]:
        """Every weight that has to be read, tied ones included."""
        written = [weight for shard in self.shards.values() for weight in shard.values()]
        return written + [alias for _, alias, _ in self.tied]


def plan(root: Any, paths: Collection[str], read: Read, options: Options) -> Plan:
    """Decide what the directory will hold, or raise if the save makes no model.

    `root` is what `options.select` picked. `read` gives the contents of some of the `paths`.
    """
    if "model_index.json" in paths and not options.select:
        raise CkptdError("This is a diffusers pipeline, not one model. Take it without --to.")
    beside = companions.gather(paths, read, options.select, options.base)
    has_own = has_weight_files(paths) and (options.select or "").strip("/.") in ("", "model")
    # Under ZeRO-3, those files may hold only placeholders.
    stored = stored_in(own_weights(root, paths)) if has_own else {}
    is_published = bool(stored) and beside.is_own
    branch = own_weights(root, paths) if stored else root
    stored = stored or zero.whole(root, stored_in(root))
    beyond = {dotted(each.name): each for each in extras(branch, with_optimizer=False)}
    stored = {key: weight for key, weight in stored.items() if key not in beyond}
    result = Plan(beside.files)
    if options.merge and not beside.is_adapter:
        raise Mismatch(f"--merge needs an adapter, but the save has no {ADAPTER_CONFIG}.")
    if beside.is_adapter:
        if not is_published:
            raise CkptdError(
                f"The save has an adapter's config, but no {shards.ADAPTER} at its top."
            )
        dtype = None if options.merge else options.dtype
        result.shards = {shards.ADAPTER: _as_they_are(stored, dtype)}
        if options.merge:
            optional.require("--merge", "torch", "transformers", "peft")
            result.merge = options
        else:
            result.notes.append("This is an adapter: an engine needs its base model too.")
    else:
        _plan_model(result, beside, stored, options, is_published)
    if options.dtype and any(weight.compute for weight in result.weights):
        optional.require("--dtype", "torch")
    result.lost |= _lost(beyond, stored, result.weights, is_whole=is_published)
    if not options.lossy:
        require_no_loss(result.lost, "The model's directory")
    elif result.lost:
        result.notes.append(f"Left out {listing(list(result.lost))}.")
    if "modules.json" in paths:  # sentence-transformers' pooling and projection
        modules = sorted(filter(_SENTENCE_FILES.fullmatch, paths))
        result.files.update(zip(modules, read(modules), strict=True))
    if not beside.has_tokenizer:
        result.notes.append("There is no tokenizer. --base DIR supplies one.")
    return result


def _lost(
    beyond: dict[str, Extra], stored: dict[str, Weight], taken: list[Weight], *, is_whole: bool
) -> dict[str, str]:
    """Find what the model's tensors have beyond plain arrays. No loader would put that back.

    Unless all that is stored is the model's, its tensors are those that have been taken.
    """
    sources = {id(array) for weight in taken for array in weight.sources}
    keys = {key for key, weight in stored.items() if sources & set(map(id, weight.sources))}
    return {
        key: extra.what
        for key, extra in beyond.items()
        if "_extra_state" not in key and (is_whole or dotted(extra.owner) in keys)
    }


def _plan_model(
    result: Plan,
    beside: Companions,
    stored: dict[str, Weight],
    options: Options,
    is_published: bool,
) -> None:
    config = original = companions.parsed(beside.files, CONFIG)
    is_quantized = bool(scheme := config.get("quantization_config"))
    if is_quantized and options.dtype:
        raise CkptdError(
            "The model is quantized, so --dtype would part its weights from their scales."
        )
    if isinstance(scheme, dict) and scheme.get("quant_method") == "torchao":
        result.lost["__metadata__"] = "torchao's description of its weights"
    if not is_published:
        optional.require(
            "Giving this save's weights their published names", "torch", "transformers"
        )
    weights = None
    if not is_quantized and not optional.lacking("torch", "transformers.core_model_loading"):
        from ckptd.models import architecture

        names, dtype = beside.base_names, options.dtype
        if fit := architecture.fit(config, stored, names, is_published=is_published, dtype=dtype):
            weights, result.tied, result.notes = fit.weights, fit.tied, fit.notes
            config = config | {"architectures": [fit.architecture]}
            for key in fit.left_out:
                if not _VALUE_HEAD.match(key):
                    result.lost[key] = f"no part of a {fit.architecture}"
            if heads := list(filter(_VALUE_HEAD.match, fit.left_out)):
                result.notes.append(f"Left out the value head: {listing(heads)}.")
    if weights is None:
        if not is_published:
            found = _by_the_base(stored, beside.base_names, config)
            stored, result.notes = found.weights, found.notes
        weights = _as_they_are(stored, options.dtype)
    if not is_quantized and (dtype := options.dtype or _commonest_float(weights.values())):
        config = companions.with_dtype(config, dtype)
    if config != original:
        result.files[CONFIG] = _json(config)
    result.shards = shards.split(weights)
    result.files[shards.INDEX] = _json(shards.index_of(result.shards))


def _by_the_base(
    stored: dict[str, Weight], names: list[str], config: dict[str, Any]
) -> locating.Found:
    """Find the model in a save by the names of the base's weights.

    For a model that transformers cannot build, nothing else tells its names.
    """
    if not names:
        raise CkptdError(
            f"transformers cannot tell the names of this {config.get('model_type')} model: it is "
            "quantized, has code of its own, or needs a newer transformers. Give a --base that "
            "holds its weights or their index."
        )
    found = locating.find(stored, set(names))
    if missing := [name for name in names if name not in found.weights]:
        raise Mismatch(
            f"config_mismatch: The save lacks {listing(missing, 3)}, which the base has."
        )
    return found


def _as_they_are(stored: dict[str, Weight], dtype: str | None) -> dict[str, Weight]:
    return {unwrapped(key): weight.cast(dtype, key) for key, weight in stored.items()}


def _commonest_float(weights: Iterable[Weight]) -> str | None:
    sizes: Counter[str] = Counter()
    for weight in weights:
        if weight.dtype in ("float64", "float32", "float16", "bfloat16"):
            sizes[weight.dtype] += weight.size_bytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write(top: Path, planned: Plan, arrays: Arrays) -> None:
    """Fill a new directory, and raise unless it passes the check. The caller puts it in place."""
    if options := planned.merge:
        write(top, replace(planned, merge=None), arrays)
        model = _merged(top, planned, options)
        shutil.rmtree(top)
        planned.notes += model.notes
        planned = model
    for names, alias, weight in planned.tied:
        if alias.sources != weight.sources and _digest(alias, arrays) != _digest(weight, arrays):
            raise Mismatch(
                f"config_mismatch: The config ties {names}, but they differ in the save. It needs "
                "a config in which tie_word_embeddings is false."
            )
    top.mkdir()
    for name, weights in planned.shards.items():
        shards.write(top / name, weights, arrays)
    for name, data in planned.files.items():
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_bytes(data)
    report = check(top)
    is_damaged = report.status not in SERVABLE
    for item in report.findings:
        if is_damaged or (item.code == "config_mismatch" and item.severity != "note"):
            raise BadCheckpoint(f"The model was not written: {item.code}: {item.message}")
    for name in (*planned.shards, *planned.files):
        sync_file(top / name)
    sync_tree(top)


def _merged(adapter: Path, planned: Plan, options: Options) -> Plan:
    """Plan the model that a written adapter makes with its base. The weights are in memory."""
    from ckptd.models import merging

    base = str(options.base)
    theirs, names = companions.from_base(base)
    if CONFIG not in theirs or Path(base, ADAPTER_CONFIG).exists():
        raise CkptdError(f"--base {base} is not a whole model, with a {CONFIG} and no adapter.")
    if (config := companions.parsed(theirs, CONFIG)).get("quantization_config"):
        raise CkptdError(f"--base {base} is quantized. Give the model that it was made from.")
    config, weights, notes = merging.merged(
        adapter, planned.shards[shards.ADAPTER], base, config, options.dtype
    )
    files = {name: data for name, data in planned.files.items() if name != ADAPTER_CONFIG}
    result = Plan(files := files | {CONFIG: _json(config)})
    _plan_model(result, Companions(files, False, names), weights, options, is_published=False)
    result.notes += notes
    return result


def _digest(weight: Weight, arrays: Arrays) -> bytes:
    digest = blake3()
    for block in weight.blocks(arrays):
        digest.update(block)
    return digest.digest()
