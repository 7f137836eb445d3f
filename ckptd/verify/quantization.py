"""Whether a model's weights are quantized as its config says, and only then."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd.verify.model_rules import Fault, Shapes

# Methods that store packed or narrow weights with their scales. Others may quantize as they load.
_SCALED_METHODS = (
    *("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4"),
    *("gptq", "awq", "bitsandbytes"),
)
_KEYS = ("quantization_config", "quantization", "compression_config")
_PLAIN = ("float16", "bfloat16", "float32", "float64", "int64", "bool")
_PACKED = re.compile(r"(.+)\.(?:qweight|weight_packed)|(.+_proj)_blocks")
_SCALE = re.compile(r"(.+?)[._](weight[._])?(scales?(_inv)?|absmax|SCB)")


def plain(shapes: Shapes, dtypes: Mapping[str, str]) -> Shapes:
    """Return the shapes of the weights that are stored as they are used."""

    def is_quantized(key: str) -> bool:
        if dtypes[key] not in _PLAIN and len(shapes[key]) > 1:
            return not key.endswith(("bias", "mask", "_ids"))  # which are buffers
        # bitsandbytes may store its packed bytes as floats, for FSDP.
        return f"{key}.absmax" in shapes or key.endswith((".qweight", ".weight_packed"))

    return {key: shape for key, shape in shapes.items() if not is_quantized(key)}


def is_stated(config: dict[str, Any]) -> bool:
    """Whether a config, or one of its parts, speaks of any quantization."""
    tables = [config, *(part for part in config.values() if type(part) is dict)]
    return any(table.get(key) for table in tables for key in _KEYS)


def faults(config: dict[str, Any], shapes: Shapes, dtypes: Mapping[str, str]) -> Iterator[Fault]:
    kept = plain(shapes, dtypes)
    modules = {key: module for key in shapes if key not in kept and (module := _module(key))}
    scaled = {match[1] for match in map(_SCALE.fullmatch, shapes) if match} if modules else set()
    stated = config.get("quantization_config")
    if type(stated) is dict and (method := stated.get("quant_method")) in _SCALED_METHODS:
        if len(kept) == len(shapes) and _packs_weights(stated):
            message = (
                f"The config says that the model is quantized with {method}, but no weight is. "
                "After a merge or a dequantization, remove its quantization_config."
            )
            yield "", message
        for key, module in modules.items():
            if module not in scaled:
                message = (
                    f"The config says that the model is quantized, and {key} is {dtypes[key]}, but "
                    "its scales are missing. Without them its values are far too large."
                )
                yield key, message
    elif not is_stated(config):
        for key in [key for key, module in modules.items() if module in scaled][:1]:
            message = (
                f"{key} is {dtypes[key]} and has scales, but the config has no "
                "quantization_config, so loaders will not apply them."
            )
            yield key, message


def _module(key: str) -> str | None:
    if packed := _PACKED.fullmatch(key):
        return packed[1] or packed[2]
    return key.removesuffix(".weight") if key.endswith((".weight", "_proj")) else None


def _packs_weights(stated: dict[str, Any]) -> bool:
    """Whether a config promises quantized weights, not only a quantized cache or a calibration."""
    if stated["quant_method"] == "compressed-tensors":
        is_packed = "quantized" in str(stated.get("format"))
        return is_packed and stated.get("quantization_status") == "compressed"
    if stated["quant_method"] == "modelopt":
        return bool(stated.get("quant_algo"))
    return not stated.get("dequantize")
