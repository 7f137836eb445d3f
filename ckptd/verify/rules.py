"""From what the pass observed to findings, allowing for the odd numbers in healthy files."""

import re
from collections.abc import Callable, Iterator

from ckptd.formats import dtypes
from ckptd.formats.description import Description, Storage, Tensor
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing, plural
from ckptd.verify.non_finite import Tally
from ckptd.verify.single_pass import Observations

_BLANK_FILE_BYTES = 64 << 10
_MOMENT = re.compile(
    r"(^|[/.])((max_)?exp_avg(_sq(_row|_col)?|_var)?|exp_inf|momentum_buffer|square_avg|acc_delta)$"
)
_MODEL_KEY = re.compile(r"[^/]*(model|state_dict|module|net|ema|generator|weights)[^/]*/", re.I)
_WEIGHT = re.compile(r"(weight|bias|running_mean|running_var)[^/.]*$")

# Given tensor names, returns those that were finite in an earlier save.
Baseline = Callable[[set[str]], set[str]]


def checksum_findings(description: Description, seen: Observations) -> Iterator[Finding]:
    for storage in description.storages:
        crc, place = seen.crcs.get(storage, 0), storage.offset
        if storage in seen.undecodable:
            message = f"The compressed data of {_owners(storage)} does not inflate."
            yield finding("checksum_mismatch", message, offset=place, tensor=storage.tensor_name)
        elif storage.crc is None or storage.crc == crc:
            continue
        elif storage.crc == 0 and storage not in seen.not_blank:
            yield finding(
                "missing_data",
                f"Room was left for {_owners(storage)}, but never filled.",
                offset=place,
                tensor=storage.tensor_name,
                hint="The file was saved under torch.serialization.skip_data(), "
                "and loads as zeros. Save again without it.",
            )
        else:
            message = (
                f"The {storage.size_bytes:,} bytes of {_owners(storage)}, from byte {place:,}, "
                f"have CRC-32 {crc:08x}, but were saved with {storage.crc:08x}."
            )
            yield finding("checksum_mismatch", message, offset=place, tensor=storage.tensor_name)


def _owners(storage: Storage) -> str:
    if len(storage.tensors) < 2:
        return storage.label
    return "tensors " + listing([f"'{tensor.name}'" for tensor in storage.tensors])


def value_findings(
    description: Description, seen: Observations, baseline: Baseline
) -> Iterator[Finding]:
    yield from _non_finite(description, seen, baseline)
    yield from _zeroed(description, seen)
    yield from _placeholders(description.tensors)


def _non_finite(
    description: Description, seen: Observations, baseline: Baseline
) -> Iterator[Finding]:
    if not seen.non_finite:
        return
    has_model_key = any(_MODEL_KEY.match(tensor.name) for tensor in description.tensors)

    def is_model(name: str) -> bool:
        return not has_model_key or bool(_MODEL_KEY.match(name) or _WEIGHT.search(name))

    causes = {tensor: _cause(tensor, tally) for tensor, tally in seen.non_finite.items()}
    doubtful = {t.name for t, cause in causes.items() if cause is None and t.elements > 1}
    newly_infinite = baseline(set(filter(is_model, doubtful)))
    for tensor, tally in seen.non_finite.items():
        cause = causes[tensor]
        if cause is None and tensor.name in newly_infinite:
            cause = " It was finite in an earlier save."
        counts = ((tally.nans, "NaN"), (tally.infinities, "Inf"))
        held = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        message = f"{_capital(tensor.label)} has {held} in {plural(tensor.elements, 'element')}."
        storage, offset = tensor.storage, None
        if storage and storage.offset is not None and storage.deflated_bytes is None:
            offset = storage.offset + tally.first_byte
        if cause is not None:
            yield finding("non_finite", message + cause, offset=offset, tensor=tensor.name)
        else:
            hint = "Masks, observers and scalars such as a best loss often hold these."
            yield finding(
                "non_finite",
                message,
                severity=Severity.NOTE,
                hint=hint,
                offset=offset,
                tensor=tensor.name,
            )


def _cause(tensor: Tensor, tally: Tally) -> str | None:
    """Why these values are suspect whatever earlier saves held; None if they are not."""
    several = tensor.elements > 1
    if tally.nans and several:
        return ""
    if tally.infinities and (_MOMENT.search(tensor.name) or (tensor.in_optimizer and several)):
        return " It is optimizer state."
    return None


def _zeroed(description: Description, seen: Observations) -> Iterator[Finding]:
    held: dict[Storage, int] = {}
    for tensor in description.tensors:
        if tensor.storage in seen.not_blank:
            break
        if storage := tensor.storage:
            size = tensor.elements * dtypes.lookup(tensor.dtype).bits // 8
            held[storage] = min(storage.size_bytes, held.get(storage, 0) + size)
    else:
        if (total := sum(held.values())) >= _BLANK_FILE_BYTES:
            yield finding("zeroed", f"Every tensor is all zeros, {total:,} bytes in all.")
            return
    for start, end, storage in seen.holes:
        message = (
            f"Bytes {start:,} to {end:,} are all zero. The run lies on page boundaries of the "
            f"file and cuts through {storage.label}."
        )
        yield finding("zeroed", message, offset=start, tensor=storage.tensor_name)


def _placeholders(tensors: list[Tensor]) -> Iterator[Finding]:
    hollow = [t.name for t in tensors if t.storage is None or (t.shape == (0,) and not t.part)]
    if not tensors:
        yield finding("no_weights", "The file holds no tensors.")
    elif hollow:
        message = f"Some tensors have shape [0] or are on the meta device: {listing(hollow)}."
        yield finding("no_weights", message, tensor=hollow[0])


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
