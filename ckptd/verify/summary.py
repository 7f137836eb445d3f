"""What the pass saw of a file, as JSON for the node that judges the whole.

Tensors and storages go by their places in the description, since their names depend on the other
files. The fingerprint shows that both nodes have the same description.
"""

from dataclasses import astuple
from typing import Any

from blake3 import blake3

from ckptd.formats.description import Description, Storage
from ckptd.formats.dtypes import FloatBits
from ckptd.verify.holes import Hole
from ckptd.verify.non_finite import Tally
from ckptd.verify.single_pass import Observations


def _storages(description: Description) -> list[Storage]:
    viewed = (tensor.storage for tensor in description.tensors if tensor.storage)
    return list(dict.fromkeys((*description.storages, *viewed)))


def fingerprint(description: Description) -> str:
    numbers = {storage: n for n, storage in enumerate(_storages(description))}
    storages = [(s.offset, s.size_bytes, s.packed_bytes, len(s.tensors)) for s in numbers]
    tensors = [
        (t.dtype, t.shape, t.strides, t.offset_bytes, t.storage and numbers[t.storage])
        for t in description.tensors
    ]
    return blake3(ascii((description.format, storages, tensors)).encode()).hexdigest(16)


def encode(description: Description, seen: Observations) -> dict[str, Any]:
    storages = {storage: n for n, storage in enumerate(_storages(description))}
    tensors = {tensor: n for n, tensor in enumerate(description.tensors)}
    return {
        "crcs": [(storages[storage], crc) for storage, crc in seen.crcs.items()],
        "undecodable": [storages[storage] for storage in seen.undecodable],
        "non_finite": [
            (tensors[tensor], *map(int, astuple(tally)))
            for tensor, tally in seen.non_finite.items()
            if tensor in tensors
        ],
        "peaks": [
            (storages[storage], bits, int(top))
            for bits, tops in seen.peaks.items()
            for storage, top in tops.items()
        ],
        "not_blank": [storages[storage] for storage in seen.not_blank],
        "holes": [(int(start), int(end), storages[storage]) for start, end, storage in seen.holes],
        "digest": (seen.digest or b"").hex(),
        "below_zero": [(tensors[t], low) for t, low in seen.below_zero.items() if t in tensors],
    }


def decode(description: Description, told: dict[str, Any]) -> Observations:
    storages, tensors = _storages(description), description.tensors
    seen = Observations(
        {storages[n]: crc for n, crc in told["crcs"]},
        [storages[n] for n in told["undecodable"]],
        {
            tensors[n]: Tally(nans, infinities, first_byte, bool(has_positive))
            for n, nans, infinities, first_byte, has_positive in told["non_finite"]
        },
        {},
        {storages[n] for n in told["not_blank"]},
        [Hole(start, end, storages[n]) for start, end, n in told["holes"]],
        bytes.fromhex(told["digest"]),
        {tensors[n]: lowest for n, lowest in told["below_zero"]},
    )
    seen.add_peaks(
        (storages[n], FloatBits(width_bytes, infinity, tuple(nans)), top)
        for n, (width_bytes, infinity, nans), top in told["peaks"]
    )
    return seen
