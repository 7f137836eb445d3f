"""How a save's tensors become a live model's, and whether they fit it. Nothing here changes it."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptd.models import conversions
from ckptd.models.companions import ADAPTER_CONFIG, CONFIG
from ckptd.models.conversions import Conversion, State
from ckptd.models.weights import unwrapped
from ckptd.types.errors import Mismatch
from ckptd.types.text import listing

_PACKED = (torch.uint8, torch.int8, torch.int32)  # what quantizers keep their codes in
# Parts of a config's keys that do not bear on the logits of a model that is not training.
_HARMLESS = (
    *("dtype", "use_cache", "version", "architectures", "name_or_path", "token_id", "drop"),
    *("label", "output_", "return_", "initializer", "problem_type", "quantization", "model_type"),
)


@dataclass
class Update:
    """Which of a save's tensors go to which of a live model's."""

    targets: State  # the model's tensors that a whole save sets
    conversion: Conversion
    pairs: dict[str, str] = field(default_factory=dict)  # the conversion's result, by target
    warnings: list[str] = field(default_factory=list)
    finish: Callable[[], None] = lambda: None  # once the tensors are in


def library_model(model: Any) -> Any:
    """Return the transformers or PEFT model that this is or wraps, or else None.

    DDP and torch.compile wrap a model.
    """
    inner = dict(model.named_children()) if isinstance(model, torch.nn.Module) else {}
    if list(inner) in (["module"], ["_orig_mod"]):
        return library_model(*inner.values())
    library = sys.modules.get("transformers.modeling_utils")
    is_transformers = library and isinstance(model, library.PreTrainedModel)
    return model if is_transformers or getattr(model, "peft_config", None) else None


def update_of(
    model: Any, saved: State, config_of: Callable[[str], dict[str, Any]], *, strict: bool
) -> Update:
    """Match a save's tensors to the model's, or raise `Mismatch` unless all can be copied.

    `saved` is on the meta device. `config_of` gives a JSON file of the save, empty if it has none.
    """
    targets = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
    }
    update = Update(targets, Conversion({key: key for key in saved}))
    inner, is_transformers = library_model(model), False
    live = set(map(unwrapped, targets))
    if adapters := getattr(inner, "peft_config", None):
        has_live_names = any(
            adapters.keys() & k.split(".") for k in live & {*map(unwrapped, saved)}
        )
        if not has_live_names:
            _for_adapter(update, inner, saved, config_of(ADAPTER_CONFIG))
    elif inner is not None and "transformers.core_model_loading" in sys.modules:  # since 5.0
        is_transformers, config = True, config_of(CONFIG)
        update.conversion = conversions.to_live(inner, live, saved, is_published=bool(config))
        ours = json.loads(inner.config.to_json_string(use_diff=False)) if config else {}
        if changed := _differences(config, ours):
            update.warnings.append(f"The model keeps its own config: {listing(changed)}.")
    _match(update, update.conversion.results(saved), inner if is_transformers else None, strict)
    return update


def _for_adapter(update: Update, model: Any, saved: State, config: dict[str, Any]) -> None:
    """Narrow the update to the tensors that the model's adapter sets.

    Only those have to be plain, so the base may be quantized.
    """
    from ckptd.models.adapters import Adapter

    adapter = Adapter(model, config)
    update.conversion, update.finish = Conversion(), adapter.rescale
    update.conversion.add_group(
        saved, list(saved), lambda state: adapter.convert({unwrapped(k): state[k] for k in state})
    )
    keys = set(map(unwrapped, adapter.keys() | update.conversion.results(saved).keys()))
    update.targets = {key: t for key, t in update.targets.items() if unwrapped(key) in keys}


def _differences(saved: dict[str, Any], live: dict[str, Any], prefix: str = "") -> list[str]:
    found = []
    for key, value in saved.items():
        if key not in live or value is None or any(word in key for word in _HARMLESS):
            continue
        if isinstance(value, dict) and isinstance(live[key], dict):
            found += _differences(value, live[key], f"{prefix}{key}.")
        elif value != live[key]:
            found.append(f"{prefix}{key} is {live[key]}, but {value} in the checkpoint")
    return found


def tied(targets: State, keys: Iterable[str]) -> list[list[str]]:
    """Group the keys by the tensor that they name."""
    groups = defaultdict(list)
    for key in keys:
        t = targets[key]
        groups[(t.device, t.data_ptr(), t.shape, t.stride()) if t.numel() else key].append(key)
    return list(groups.values())


def _match(update: Update, given: State, excuser: Any, strict: bool) -> None:
    targets = update.targets
    bare = {unwrapped(key): key for key in given if key not in targets}
    sources = {key: key if key in given else bare.get(unwrapped(key)) for key in targets}
    update.pairs = pairs = {key: source for key, source in sources.items() if source is not None}
    _require_plain(targets, {key: given[source] for key, source in pairs.items()}, given)
    missing = [keys[0] for keys in tied(targets, targets) if not pairs.keys() & keys]
    unexpected = sorted(given.keys() - pairs.values())
    if excuser is not None and (missing or unexpected):
        missing, unexpected = conversions.not_excused(excuser, missing, unexpected)
    problems = [
        f"{key} is {list(given[source].shape)} in the checkpoint and {list(targets[key].shape)} "
        "in the model"
        for key, source in pairs.items()
        if given[source].shape != targets[key].shape
    ]
    problems += [
        f"{key} is complex only in the checkpoint"
        for key, source in pairs.items()
        if given[source].is_complex() and not targets[key].is_complex()
    ]
    problems = [listing(problems, 3)] if problems else []
    if strict or not pairs:
        problems += [f"the checkpoint lacks {listing(missing)}"] if missing else []
        problems += [f"the model lacks {listing(unexpected)}"] if unexpected else []
    if problems:
        advice = _advice(missing, unexpected) if not pairs else ""
        raise Mismatch(f"The checkpoint does not fit the model: {'; '.join(problems)}.{advice}")
    if missing:
        update.warnings.append(
            f"Not in the checkpoint, so left as they were: {', '.join(missing)}."
        )
    if unexpected:
        update.warnings.append(f"Not in the model, so not loaded: {', '.join(unexpected)}.")


def _require_plain(targets: State, values: State, saved: Iterable[str]) -> None:
    if odd := [key for key, t in targets.items() if t.is_meta or not _is_plain(t)]:
        raise Mismatch(f"These are not plain tensors in memory, so use load: {listing(odd)}.")
    packed = [key for key in saved if "_packed_params" in key]
    packed += [key for key, value in values.items() if _is_quantized(targets[key], value)]
    if packed:
        raise Mismatch(
            f"Quantized modules cannot be updated in place, so use load: {listing(packed, 2)}."
        )


def _is_plain(tensor: Any) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and type(tensor.data) is torch.Tensor


def _is_quantized(target: Any, value: Any) -> bool:
    """Whether the target is a quantized weight, which a copy cannot update.

    bitsandbytes hangs the scales on the weight, where `load_state_dict` does not reach.
    """
    has_scales = hasattr(target, "quant_state") or hasattr(target, "SCB")
    is_weight = isinstance(target, torch.nn.Parameter)
    return has_scales or (is_weight and target.dtype in _PACKED and value.is_floating_point())


def _advice(missing: list[str], unexpected: list[str]) -> str:
    suffix = "." + unwrapped(missing[0]) if missing else None
    bare = map(unwrapped, unexpected)
    prefix = next(
        (key.removesuffix(suffix) for key in bare if suffix and key.endswith(suffix)), None
    )
    return f" Try select={prefix.replace('.', '/')!r}." if prefix else ""
