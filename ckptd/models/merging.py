"""`--merge`: a base model with an adapter merged into it, by PEFT itself.

The whole model is in memory. Only classes that come with transformers and PEFT are used, on the
CPU, and nothing is downloaded.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from ckptd.models import architecture
from ckptd.objects.flatten import Weight
from ckptd.types.errors import CkptdError, Mismatch
from ckptd.types.text import listing, shorten

Json = dict[str, Any]

_CLASSIFYING = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}
_GENERATING = {"CAUSAL_LM": "CAUSAL_LM", "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM"}
_HEADS = ("score", "classifier", "classifier.out_proj", "qa_outputs")
_PREFIX = "base_model.model."


def merged(
    adapter: Path, weights: dict[str, Weight], base: str, config: Json, dtype: str | None
) -> tuple[Json, dict[str, Weight], list[str]]:
    """Return the merged model's config, its weights by their live names, and notes for the user.

    `weights` are those in the directory `adapter`, and `config` is the base's. It is kept as it is
    written but for what the adapter changes, so an engine that runs the base takes the result.
    """
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    if settings.get("megatron_config") or settings.get("peft_type") == "XLORA":
        raise Mismatch("The adapter's config names other code or files, so it is not merged.")
    shapes = {key.removeprefix(_PREFIX): weight.shape for key, weight in weights.items()}
    failures = []
    for kind in _classes(settings, config):
        try:
            with _quietly(), torch.random.fork_rng(devices=[]):
                return _merge(kind, adapter, shapes, base, config, dtype)
        except Mismatch as error:
            failures.append(str(error))
    failures.append(f"transformers has no {config.get('model_type')} model for its task.")
    raise Mismatch(f"The adapter cannot be merged into {base}. {failures[0]}")


def _classes(settings: Json, config: Json) -> list[Any]:
    """Return the classes that the adapter may have been trained in, the likeliest first."""
    task, own = str(settings.get("task_type")), config.get("architectures") or []
    if table := (_CLASSIFYING | _GENERATING).get(task):
        usual = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
        names = [*(own if task in _GENERATING else []), usual.get(config.get("model_type"))]
    else:
        noted = settings.get("auto_mapping")
        names = [noted.get("base_model_class")] if isinstance(noted, dict) else []
        names += [*own, modeling_auto.MODEL_MAPPING_NAMES.get(config.get("model_type"))]
    return architecture.classes_for(config | {"architectures": list(map(str, names))})


def _merge(
    kind: Any,
    adapter: Path,
    shapes: dict[str, tuple[int, ...]],
    base: str,
    config: Json,
    dtype: str | None,
) -> tuple[Json, dict[str, Weight], list[str]]:
    try:
        parsed = kind.config_class.from_pretrained(base, local_files_only=True)
        before = json.loads(parsed.to_json_string(use_diff=False))
        for head in filter(None, (shapes.get(f"{name}.weight") for name in _HEADS)):
            parsed.num_labels = head[0]
        model, loading = kind.from_pretrained(
            base,
            config=parsed,
            dtype=dtype if dtype in ("float32", "float64") else "auto",  # a cast down comes last
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # a directory may be odd in any way
        raise CkptdError(f"Cannot load --base {base}: {_one_line(error)}") from None
    random = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    saved = {
        key.replace(".token_adapter", "").replace(".base_layer", ""): s for key, s in shapes.items()
    }
    try:
        random |= _resize(model, saved)
        tuned = peft.PeftModel.from_pretrained(
            model, str(adapter), torch_device="cpu", strict_adapter_check="error"
        )
        if tuned.active_peft_config.is_prompt_learning:
            raise ValueError("it learns a prompt, and changes no weights")
        tied = _tied_and_adapted(model)
        model = tuned.merge_and_unload()
    except Exception as error:
        raise Mismatch(f"PEFT says: {_one_line(error)}") from None
    if lacking := sorted(key for key in random - saved.keys() if not key.startswith("pooler.")):
        raise Mismatch(f"Neither has {listing(lacking, 3)} as a {kind.__name__} needs.")
    after = json.loads(model.config.to_json_string(use_diff=False))
    changes = _changes(before, after) | {"architectures": [kind.__name__]}
    if after["model_type"] != config.get("model_type"):  # the text model of a multimodal one
        config = after
    notes = [f"{tied} is tied, so PEFT's merge changes both the embedding and the head."]
    weights = {key: _weight(tensor) for key, tensor in model.state_dict().items()}
    return _overlaid(config, changes), weights, notes if tied else []


def _embeddings(model: Any) -> dict[str, Any]:
    """Return the input embedding, and the head if there is one, by their names."""
    try:
        both = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return {}
    return {name: each for name, each in model.named_modules() if any(each is b for b in both)}


def _resize(model: Any, saved: dict[str, tuple[int, ...]]) -> set[str]:
    """Give the model the adapter's vocabulary. Returns the keys that the adapter then must have."""
    layers = {f"{name}.weight": layer for name, layer in _embeddings(model).items()}
    for key, layer in layers.items():
        if key in saved and saved[key][:1] != layer.weight.shape[:1]:
            others = {k for k, other in layers.items() if other.weight is not layer.weight}
            model.resize_token_embeddings(saved[key][0], mean_resizing=False)
            return others
    return set()


def _tied_and_adapted(model: Any) -> str | None:
    layers = _embeddings(model)
    adapted = [n for n, layer in layers.items() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    is_tied = len({id(getattr(layer, "weight", layer)) for layer in layers.values()}) < len(layers)
    return adapted[0] if adapted and is_tied else None


def _changes(before: Json, after: Json) -> Json:
    changes = {}
    for key, value in after.items():
        if value != (old := before.get(key)) and key != "dtype" and not key.startswith("_"):
            is_part = key.endswith("config") and isinstance(value, dict) and isinstance(old, dict)
            changes[key] = _changes(before[key], value) if is_part else value
    return changes


def _overlaid(config: Json, changes: Json) -> Json:
    return config | {
        key: _overlaid(config.get(key) or {}, value)
        if key.endswith("config") and isinstance(value, dict)
        else value
        for key, value in changes.items()
    }


def _weight(tensor: Any) -> Weight:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Weight(dtype, tuple(tensor.shape), (), lambda _: architecture.blocks_of(tensor))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the libraries' bars and warnings. What matters in them is checked here."""
    logs = transformers.utils.logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


def _one_line(error: Exception) -> str:
    return shorten(" ".join(str(error).split()) or type(error).__name__, 400)
