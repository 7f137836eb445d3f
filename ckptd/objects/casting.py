"""Changing the dtype of floating-point tensors. No other part of `convert` needs torch."""

from collections.abc import Iterable, Iterator

from ckptd.types.errors import CkptdError

TARGETS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
ALIASES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
_SOURCES = (*TARGETS, "float8_e4m3fnuz", "float8_e5m2fnuz")


class Overflow(CkptdError):
    """A finite value would become Inf in the new dtype."""


def named(dtype: object) -> str | None:
    """The name of a dtype that can be cast to, given as torch's own or as text."""
    name = str(dtype).lower().removeprefix("torch.")
    if dtype is not None and ALIASES.get(name, name) not in TARGETS:
        raise CkptdError(f"The dtype '{dtype}' is not one of {', '.join(TARGETS)}.")
    return None if dtype is None else ALIASES.get(name, name)


def target_of(dtype: str, wanted: str | None) -> str:
    return wanted if wanted and dtype in _SOURCES else dtype


def cast(
    blocks: Iterable[bytes], source: str, target: str, name: str, *, checked: bool = True
) -> Iterator[bytes]:
    if source == target:
        yield from blocks
        return
    import torch

    dtype = getattr(torch, target)
    for block in blocks:
        before = torch.frombuffer(bytearray(block), dtype=getattr(torch, source))
        before = before.float() if before.itemsize == 1 else before
        after = before.to(dtype)
        if checked:
            wide = after.float() if after.itemsize == 1 else after
            lost = (before.isfinite() & ~wide.isfinite()) | (before.isinf() & ~wide.isinf())
            if after.itemsize == 1:  # some of these saturate
                lost |= before.isfinite() & (before.abs() > torch.finfo(dtype).max)
            if lost.any():
                raise Overflow(
                    f"Tensor '{name}' holds {before[lost].abs().max().item():.6g}, and {target} "
                    f"reaches only {torch.finfo(dtype).max:.6g}. Choose a wider --dtype."
                )
        yield after.view(torch.uint8).numpy().tobytes()
