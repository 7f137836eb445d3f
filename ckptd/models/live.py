"""How a save's tensors become a live model's, and whether they fit it. Nothing here changes it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ckptd.models import configs, conversions
from ckptd.models.companions import ADAPTER_CONFIG, CONFIG
from ckptd.models.conversions import Conversion, State
from ckptd.models.weights import unwrapped
from ckptd.objects.flatten import Extra, dotted, quantized_keys
from ckptd.types.errors import Mismatch
from ckptd.types.text import listing

_TRANSFORMERS = "transformers.modeling_utils.PreTrainedModel"
_DIFFUSERS = "diffusers.models.modeling_utils.ModelMixin"
_PACKED = (torch.uint8, torch.int8, torch.int32)  # what quantizers keep their codes in


@dataclass
class Update:
    """Which of a save's tensors go to which of a live model's."""

    targets: State  # the model's tensors that a whole save sets
    conversion: Conversion
    pairs: dict[str, str] = field(default_factory=dict)  # the conversion's result, by target
    warnings: list[str] = field(default_factory=list)
    finish: Callable[[], None] = lambda: None  # once the tensors are in


def library_model(model: Any) -> Any:
    """Return the transformers, PEFT or diffusers model that this is or wraps, or else None."""
    model = _without_wrappers(model)
    has_config = _is_of(model, _TRANSFORMERS) or _is_of(model, _DIFFUSERS)
    return model if has_config or getattr(model, "peft_config", None) else None


def _is_of(model: Any, path: str) -> bool:
    module, _, name = path.rpartition(".")
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _without_wrappers(model: Any) -> Any:
    """DDP, FSDP, Fabric and torch.compile wrap a model."""
    inner = dict(model.named_children()) if isinstance(model, torch.nn.Module) else {}
    inner.pop("_original_module", None)  # Fabric holds it twice
    is_wrapper = len(inner) == 1 and not unwrapped(f"{next(iter(inner))}.")
    return _without_wrappers(*inner.values()) if is_wrapper else model


def update_of(
    model: Any,
    saved: State,
    config_of: Callable[[str], dict[str, Any]],
    extras: dict[str, Extra],
    *,
    strict: bool,
) -> Update:
    """Match a save's tensors to the model's, or raise `Mismatch` unless all can be copied.

    `saved` is on the meta device. `config_of` gives a JSON file of the save, empty if it has none.
    `extras` are what the save's tensors have beyond `saved`, by dotted key.
    """
    targets = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor) and not key.endswith("_extra_state")
    }
    update = Update(targets, Conversion({key: key for key in saved}))
    inner, is_transformers = library_model(model), False
    live, changed = set(map(unwrapped, targets)), []
    if adapters := getattr(inner, "peft_config", None):
        has_live_names = any(
            adapters.keys() & k.split(".") for k in live & {*map(unwrapped, saved)}
        )
        if not has_live_names:
            changed = _for_adapter(update, inner, saved, config_of(ADAPTER_CONFIG))
    elif _is_of(inner, _DIFFUSERS):
        changed = configs.differences_in_diffusers(config_of(CONFIG), inner)
    elif inner is not None:
        changed = configs.differences(config := config_of(CONFIG), inner.config, _also_used(inner))
        if is_transformers := "transformers.core_model_loading" in sys.modules:  # since 5.0
            update.conversion = conversions.to_live(inner, live, saved, is_published=bool(config))
    _match(update, update.conversion.results(saved), inner if is_transformers else None, strict)
    _require_no_extras(update, extras, saved, strict)
    if changed and strict:
        raise Mismatch(
            f"The model's config gives other outputs than the checkpoint's: {listing(changed)}. "
            "Build the model from the checkpoint's config, or pass strict=False to keep its own."
        )
    if changed:
        update.warnings.append(f"The model keeps its own config: {listing(changed)}.")
    return update


def _also_used(model: Any) -> set[str]:
    """The settings that most models need only for training or generating, and this one for more."""
    counts_from_it = any(hasattr(m, "create_position_ids_from_input_ids") for m in model.modules())
    return {"pad_token_id"} if counts_from_it else set()


def _for_adapter(update: Update, model: Any, saved: State, config: dict[str, Any]) -> list[str]:
    """Narrow the update to the tensors that the model's adapter sets.

    Only those have to be plain, so the base may be quantized. Returns the settings that differ.
    """
    from ckptd.models.adapters import Adapter

    adapter = Adapter(model, config)
    update.conversion, update.finish = Conversion(), adapter.rescale
    update.conversion.add_group(
        saved, list(saved), lambda state: adapter.convert({unwrapped(k): state[k] for k in state})
    )
    keys = set(map(unwrapped, adapter.keys() | update.conversion.results(saved).keys()))
    update.targets = {key: t for key, t in update.targets.items() if unwrapped(key) in keys}
    return configs.differences_in_adapter(config, adapter.config)


def _require_no_extras(
    update: Update, extras: dict[str, Extra], saved: State, strict: bool
) -> None:
    """Refuse a weight's codes without their scale, and if strict, a tensor that is not plain.

    As with `load_state_dict`, the attributes of a floating-point tensor are the model's own affair.
    """
    packed = {key: extra for key, extra in extras.items() if extra.is_packed}
    if scales := [key for key, extra in packed.items() if dotted(extra.owner) in saved]:
        raise Mismatch(
            f"A copy cannot carry {listing(scales, 2)} of a quantized weight, so use load."
        )
    if packed and strict:
        raise Mismatch(f"These are not plain tensors, so use load: {listing(list(packed))}.")
    if packed:
        update.warnings.append(f"Not plain tensors, so not loaded: {', '.join(packed)}.")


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
    _require_plain(targets, pairs, given)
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


def _require_plain(targets: State, pairs: dict[str, str], saved: State) -> None:
    if odd := [key for key, t in targets.items() if t.is_meta or not _is_plain(t)]:
        raise Mismatch(f"These are not plain tensors in memory, so use load: {listing(odd)}.")
    packed = [key for key in saved if "_packed_params" in key]
    packed += [key for key, source in pairs.items() if _is_quantized(targets[key], saved[source])]
    parts = quantized_keys({key: str(t.dtype).removeprefix("torch.") for key, t in saved.items()})
    taken = set(pairs.values())
    packed += [key for key in sorted(parts - taken) if key.rpartition("_scale")[0] in parts & taken]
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
    """Whether either is a quantized weight, which a copy cannot carry over.

    bitsandbytes hangs the scales on the weight, where `load_state_dict` does not reach.
    """
    has_scales = hasattr(target, "quant_state") or hasattr(target, "SCB")
    is_weight = isinstance(target, torch.nn.Parameter)
    pairs = (target, value), (value, target)
    is_mixed = any(one.dtype in _PACKED and other.is_floating_point() for one, other in pairs)
    return has_scales or (is_weight and is_mixed)


def _advice(missing: list[str], unexpected: list[str]) -> str:
    suffix = "." + unwrapped(missing[0]) if missing else None
    bare = map(unwrapped, unexpected)
    prefix = next(
        (key.removesuffix(suffix) for key in bare if suffix and key.endswith(suffix)), None
    )
    return f" Try select={prefix.replace('.', '/')!r}." if prefix else ""
