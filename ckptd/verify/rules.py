"""From what the pass observed to findings, allowing for the odd numbers in healthy files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ckptd.formats import dtypes
from ckptd.formats.description import Description, Storage, Tensor
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing, plural
from ckptd.verify import roles, samples
from ckptd.verify.non_finite import Tally
from ckptd.verify.single_pass import Observations

_BLANK_FILE_BYTES = 64 << 10

# Given tensor names, returns those that were finite in an earlier save.
Baseline = Callable[[set[str]], set[str]]


def checksum_findings(description: Description, seen: Observations) -> Iterator[Finding]:
    for storage in description.storages:
        crc, place = seen.crcs.get(storage, 0), storage.offset
        if storage in seen.undecodable:
            message = f"The stored data of {_owners(storage)} cannot be decoded."
            code = "malformed" if storage.text_dtype else "checksum_mismatch"
            yield finding(code, message, offset=place, tensor=storage.tensor_name)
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
    save: Save, seen: Mapping[Member, Observations], baseline: Baseline
) -> Iterator[Finding]:
    tallies = {tensor: tally for each in seen.values() for tensor, tally in each.non_finite.items()}
    model = roles.model_names(save.tensors) if tallies else set()
    figures = {
        t
        for t, n in tallies.items()
        if roles.is_a_figure(t, t.name in model or n.nans == t.elements)
    }
    undecided = (t for t, tally in tallies.items() if _cause(t, tally) is None and t.elements > 1)
    doubtful = {t.name for t in undecided if t not in figures} & model
    causes = {
        t.name: " It is a weight, not a mask. A cast to float16 overflows above 65,504."
        for t, tally in tallies.items()
        if t.name in doubtful and _is_infinite_weight(save, t, tally)
    }
    causes |= dict.fromkeys(baseline(doubtful), " It was finite in an earlier save.")
    has_content = any(storage.tensors for each in seen.values() for storage in each.not_blank)
    for member, description in save.described:
        own = list(_non_finite(seen[member], causes, figures))
        # Among other files, one whose checksums vouch for its zeros is an optimizer's first state.
        if not (has_content and description.checksummed):
            own += zeroed(description, seen[member])
        if not save.checkpoint.is_directory:
            own += _placeholders(description.tensors)
        yield from (replace(item, file=member.path) for item in own)


def _non_finite(
    seen: Observations, causes: Mapping[str, str], figures: set[Tensor]
) -> Iterator[Finding]:
    for tensor, tally in seen.non_finite.items():
        cause = None if tensor in figures else _cause(tensor, tally)
        if cause is None:
            cause = causes.get(tensor.name)
        counts = ((tally.nans, "NaN"), (tally.infinities, "Inf"))
        held = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        message = f"{_capital(tensor.label)} has {held} in {plural(tensor.elements, 'element')}."
        storage, offset = tensor.storage, None
        if storage and storage.offset is not None and storage.packed_bytes is None:
            offset = storage.offset + tally.first_byte
        found = finding("non_finite", message + (cause or ""), offset=offset, tensor=tensor.name)
        hint = "Masks, observers, metrics and scalars such as a best loss often hold these."
        yield replace(found, severity=Severity.NOTE, hint=hint) if cause is None else found


def _cause(tensor: Tensor, tally: Tally) -> str | None:
    """Why these values are suspect whatever earlier saves held; None if they are not."""
    several = tensor.elements > 1
    if tensor.is_scratch:
        return None
    if tally.nans and several:
        return ""
    if tally.infinities and (roles.is_moment(tensor) or (tensor.in_optimizer and several)):
        return " It is optimizer state."
    return None


def _is_infinite_weight(save: Save, tensor: Tensor, tally: Tally) -> bool:
    """Whether a tensor's infinities are in a learned weight, where none belong.

    A bias may ban tokens or positions with -inf, and a mask holds nothing else but zeros.
    """
    if not (roles.is_learned(tensor) and samples.can_take(tensor)):
        return False
    if tally.has_positive or not roles.is_weight(tensor):
        return tally.has_positive
    sample = samples.take(save, tensor)
    return bool(sample[np.isfinite(sample)].any())


def zeroed(description: Description, seen: Observations) -> Iterator[Finding]:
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
    hollow = [tensor.name for tensor in tensors if tensor.is_placeholder]
    if not tensors:
        yield finding("no_weights", "The file holds no tensors.", severity=Severity.NOTE)
    elif hollow:
        message = f"Some tensors have shape [0] or are on the meta device: {listing(hollow)}."
        yield finding("no_weights", message, tensor=hollow[0], severity=Severity.NOTE)


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
