"""Whether a running engine can take a model directory. A reload reads only tensors, in place."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from blake3 import blake3

from ckptd.formats import registry
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import FileReader
from ckptd.types.text import listing, shorten

Shapes = dict[str, tuple[int, ...]]

ADAPTER_CONFIG = "adapter_config.json"

# Keys that say how a model was saved or trained. An engine casts weights to its own dtype.
_IDLE_KEYS = {
    *("transformers_version", "_name_or_path", "_commit_hash", "_from_model_config"),
    *("_attn_implementation_autoset", "dtype", "torch_dtype", "use_cache", "pad_token_id"),
    *("gradient_checkpointing", "initializer_range", "output_attentions", "output_hidden_states"),
}
_IDLE_ENDINGS = ("dropout", "dropout_prob", "_pdrop")
_SETTINGS = ("config.json", "generation_config.json", "preprocessor_config.json")
_TOKENIZER_PARTS = ("model", "added_tokens", "normalizer", "pre_tokenizer", "post_processor")
_TEMPLATE, _TOKENIZER = "the chat template", "tokenizer.json"
_MOST_NAMED = 20
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")


def is_model(directory: Path) -> bool:
    return _json(directory / "config.json") is not None


def is_adapter(directory: Path) -> bool:
    """Whether it holds a PEFT adapter, and no whole model beside that."""
    whole = [*directory.glob("model*.safetensors"), *directory.glob("pytorch_model*.bin")]
    return (directory / ADAPTER_CONFIG).is_file() and not whole


def directory_of(source: str) -> Path | None:
    """Find an engine's model on this host, given its path or its Hub id."""
    if is_model(Path(source)):
        return Path(source)
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    cache = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
    repo = Path(cache, f"models--{source.replace('/', '--')}")
    snapshot = repo / "snapshots" / (_text(repo / "refs/main") or "").strip()
    return snapshot if is_model(snapshot) else None


def misfit(new: Path, held: Sequence[Path]) -> str | None:
    """Say why an engine must restart to take `new`, or return None if a reload will do.

    `held` are the directories that it has read, latest first.
    """
    if not held or held[0] == new:
        return None
    return "; ".join(_differences(new, held)) or None


def adapter_misfit(adapter: Path, base: Path) -> str | None:
    """Say how an adapter shows that it was trained on another base, if it does.

    Where the base has its weights under other names, or packed, that shows nothing.
    """
    factors, weights = shapes(adapter, "adapter_model"), shapes(base)
    is_packed = bool((_json(base / "config.json") or {}).get("quantization_config"))
    layers = {_layer_of(name) for name in weights}
    for match in filter(None, map(_FACTOR.fullmatch, sorted(factors))):
        down, up = factors[match[0]], factors.get(match[0].replace(".lora_A.", ".lora_B."), ())
        stack, number = _layer_of(name := f"{match[1]}.weight")
        if number and (stack, "0") in layers and (stack, number) not in layers:
            return f"it adapts {shorten(name)}, which the engine's model lacks"
        its, own = [*up[:1], *down[1:]], list(weights.get(name, ()))
        if len(its) == len(own) == 2 and sorted(its) != sorted(own) and not is_packed:
            return f"it adapts a {shorten(name)} of {its}, but the engine's is {own}"
    return None


def _layer_of(name: str) -> tuple[str, str]:
    match = re.match(r"(.*?)\.(\d+)\.", name)
    return (match[1], match[2]) if match else (name, "")


def tokenizer_misfit(new: Path, held: Path) -> str:
    """Say how a directory's tokenizer and chat template differ from an engine's."""
    own = {part: each for part, each in _settings(new).items() if part not in _SETTINGS}
    return "; ".join(_setting_differences({_TEMPLATE: {}} | _settings(held), own))


def _differences(new: Path, held: Sequence[Path]) -> Iterator[str]:
    before: dict[str, Any] = {_TEMPLATE: {}}
    for directory in reversed(held):
        before |= _settings(directory)
    after = _settings(new)
    if old_shapes := shapes(held[0]):
        is_tied = after.get("config.json", {}).get("tie_word_embeddings") is not False
        yield from islice(_shape_differences(old_shapes, shapes(new), is_tied), 1)
    yield from _setting_differences(before, after)


def _setting_differences(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    if after.get(_TEMPLATE, before[_TEMPLATE]) != before[_TEMPLATE]:
        yield f"{_TEMPLATE} has changed"
    for file in (file for file in (*_SETTINGS, _TOKENIZER) if file in before and file in after):
        old, now = before[file], after[file]
        keys = sorted(key for key in old.keys() | now.keys() if old.get(key) != now.get(key))
        if len(keys) > 1 or (keys and file == _TOKENIZER):
            yield f"{file} differs in {listing(keys, _MOST_NAMED)}"
        elif keys:
            values = (shorten(json.dumps(each.get(keys[0])), 60) for each in (old, now))
            yield f"{shorten(keys[0])} in {file} has gone from {' to '.join(values)}"


def _shape_differences(old: Shapes, new: Shapes, is_tied: bool) -> Iterator[str]:
    def matters(name: str) -> bool:
        """Whether it is a difference that this tensor has come or gone.

        Writers differ on whether to save a tied head, and buffers that engines compute.
        """
        return not (name.endswith("rotary_emb.inv_freq") or (is_tied and name == "lm_head.weight"))

    for name in sorted(old.keys() & new.keys()):
        if old[name] != new[name]:
            yield f"{shorten(name)} has gone from {list(old[name])} to {list(new[name])}"
    if lost := sorted(filter(matters, old.keys() - new.keys())):
        yield f"it lacks {listing(lost)}"  # vLLM would only log them, and keep its old ones
    if added := sorted(filter(matters, new.keys() - old.keys())):
        yield f"it adds {listing(added)}"


def shapes(directory: Path, stem: str = "pytorch_model") -> Shapes:
    """Return the shapes of the tensors that an engine would read, by name."""
    index = _json(directory / "model.safetensors.index.json") or {}
    files = list(directory.glob("*.safetensors")) or list(directory.glob(f"{stem}*.bin"))
    if isinstance(weight_map := index.get("weight_map"), dict):
        listed = set(map(str, weight_map.values()))
        files = [path for path in files if path.name in listed]
    found: Shapes = {}
    for path in files:
        try:
            with FileReader(path) as reader:
                found |= {t.name: t.shape for t in registry.describe(reader, path.name).tensors}
        except (OSError, Refusal, OtherFormat):
            continue
    return found


def _settings(directory: Path) -> dict[str, Any]:
    """Return the settings that an engine reads only at its start.

    A part that the save does not have is left out.
    """
    found: dict[str, Any] = {}
    for file in _SETTINGS:
        if (content := _json(directory / file)) is not None:
            found[file] = _flat(content)
    with contextlib.suppress(OSError):
        status = (path := directory / _TOKENIZER).stat()
        found[_TOKENIZER] = _tokenizer_digests(path, (status.st_size, status.st_ctime_ns))
    if (templates := _templates(directory)) is not None:
        found[_TEMPLATE] = templates
    return found


@lru_cache(8)
def _tokenizer_digests(path: Path, stamp: tuple[int, int]) -> dict[str, bytes]:
    """Return a digest of each part of a tokenizer that decides its tokens, by its dotted key.

    It is cached, since the file is large and a follower that awaits a restart asks each second.
    """
    parts: dict[str, Any] = {}
    for name, part in (_json(path) or {}).items():
        if name in _TOKENIZER_PARTS:
            inner = part.items() if isinstance(part, dict) else ()
            parts |= {f"{name}.{key}": value for key, value in inner} or {name: part}
    texts = {
        key: json.dumps(part, sort_keys=True) for key, part in parts.items() if part is not None
    }
    return {key: blake3(text.encode()).digest() for key, text in texts.items()}


def _flat(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a config, so that two that mean the same are equal.

    A null counts as no key, and `[2]` as `2`.
    """
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if key in _IDLE_KEYS or key.endswith(_IDLE_ENDINGS) or value is None:
            continue
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return flat


def _templates(directory: Path) -> dict[str, Any] | None:
    """Return the chat templates by name, or None if no file could hold one.

    transformers has kept them in three places, of which the later win.
    """
    found: dict[str, Any] | None = None
    for file in ("tokenizer_config.json", "chat_template.json"):
        if (content := _json(directory / file)) is not None:
            found, template = found or {}, content.get("chat_template")
            if isinstance(template, list):
                named = (each for each in template if isinstance(each, dict))
                found = {str(each.get("name")): each.get("template") for each in named}
            elif template:
                found = {"default": template}
    files = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    for name, path in {"default": directory / "chat_template.jinja", **files}.items():
        if (text := _text(path)) is not None:
            found = {**(found or {}), name: text}
    return found


def _text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError):
        return None


def _json(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(_text(path) or "")
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
