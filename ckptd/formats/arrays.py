"""Reading a tensor's elements in row-major order, in bounded memory, whatever its strides."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckptd.formats import content, dtypes, object_reader
from ckptd.formats.description import Sliced, Storage, Tensor, damage
from ckptd.formats.reader import Reader, SourceChanged
from ckptd.formats.zip_read import Undecodable

Array = Tensor | Sliced
Box = tuple[tuple[int, ...], tuple[int, ...]]  # the first index and the size in each dimension

BLOCK_BYTES = 16 << 20


class Arrays:
    """Reads the elements of a save's tensors.

    `locate` gives the reader of a storage's file, and says whether that is big-endian.
    """

    def __init__(self, locate: Callable[[Storage], tuple[Reader, bool]]) -> None:
        self._locate = locate
        self._unpacked: tuple[Storage, IO[bytes]] | None = None

    def close(self) -> None:
        if self._unpacked:
            self._unpacked[1].close()
            self._unpacked = None

    def expect(self, tensor: Tensor, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce the starts and sizes of several reads."""
        if (storage := tensor.storage) and (at := storage.offset) and storage.packed_bytes is None:
            object_reader.expect(self._locate(storage)[0], ((at + s, n) for s, n in ranges))

    def read(self, tensor: Tensor, start: int, size_bytes: int) -> bytes:
        """Bytes of the tensor's storage, little-endian."""
        storage = tensor.storage
        if storage is None or not size_bytes:
            return b""
        if storage.inline is not None:
            return storage.inline[start : start + size_bytes]
        reader, big_endian = self._locate(storage)
        if storage.packed_bytes is None:
            data = reader.read((storage.offset or 0) + start, size_bytes)
        else:
            (file := self._unpack(reader, storage)).seek(start)
            data = file.read(size_bytes)
        if big_endian:
            return bytes(content.swapped(data, dtypes.lookup(tensor.dtype).word_bytes))
        return data

    def storage_blocks(self, tensor: Tensor, size_bytes: int) -> Iterator[bytes]:
        """Yield so many bytes from the start of the tensor's storage, a block at a time."""
        for at in range(0, size_bytes, BLOCK_BYTES):
            yield self.read(tensor, at, min(BLOCK_BYTES, size_bytes - at))

    def _unpack(self, reader: Reader, storage: Storage) -> IO[bytes]:
        if self._unpacked is None or self._unpacked[0] is not storage:
            self.close()
            self._unpacked = storage, tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
            try:
                for block in content.blocks(reader, storage):
                    self._unpacked[1].write(block)
            except Undecodable:
                self.close()
                raise damage(
                    "malformed", f"The data of {storage.label} cannot be decoded."
                ) from None
        return self._unpacked[1]

    def blocks(self, array: Array, block_elements: int | None = None) -> Iterator[bytes]:
        """Yield an array's elements in row-major order, a bounded block at a time.

        Two arrays of one shape are cut alike if they are given the same `block_elements`.
        """
        most = block_elements or BLOCK_BYTES // dtypes.lookup(array.dtype).size_bytes
        for box in _boxes(array.shape, most):
            out = np.zeros(_squeezed(box[1], box[1]), _opaque(array.dtype))
            if isinstance(array, Tensor):
                self._fill(out, array, box)
            else:
                self._assemble(out, array, box)
            yield out.tobytes()

    def scalar(self, tensor: Tensor) -> float | None:
        if (
            tensor.elements != 1
            or tensor.storage is None
            or (tensor.storage.offset is None and not tensor.storage.inline)
        ):
            return None
        values = to_numbers(next(self.blocks(tensor)), tensor.dtype)
        return None if values is None else float(values[0])

    def _assemble(self, out: NDArray[Any], array: Sliced, box: Box) -> None:
        for origin, part in array.slices:
            low = tuple(map(max, box[0], origin))
            ends = zip(box[0], box[1], origin, part.shape, strict=True)
            sizes = tuple(
                min(a + n, b + m) - at for (a, n, b, m), at in zip(ends, low, strict=True)
            )
            if all(size > 0 for size in sizes):
                where = [
                    slice(at - a, at - a + n) for at, a, n in zip(low, box[0], sizes, strict=True)
                ]
                target = out[(*_squeezed(where, box[1]), ...)].squeeze()
                self._fill(
                    target, part, (tuple(at - o for at, o in zip(low, origin, strict=True)), sizes)
                )

    def _fill(self, out: NDArray[Any], tensor: Tensor, box: Box) -> None:
        """Read a box of a tensor into `out`.

        `out` has the box's shape without its dimensions of size 1, as numpy allows only 32.
        """
        first = sum(index * stride for index, stride in zip(box[0], tensor.strides, strict=True))
        pending = [(out, first)]
        strides = _squeezed(tensor.strides, box[1])
        while pending:
            target, first = pending.pop()
            reaches = [(n - 1) * stride for n, stride in zip(target.shape, strides, strict=True)]
            span_bytes = (1 + sum(reaches)) * out.itemsize
            if span_bytes > 2 * BLOCK_BYTES:
                axis = reaches.index(max(reaches))
                half = target.shape[axis] // 2
                before, after = np.split(target, [half], axis)
                pending += [(after, first + half * strides[axis]), (before, first)]
                continue
            data = self.read(tensor, tensor.offset_bytes + first * out.itemsize, span_bytes)
            if len(data) < span_bytes:
                raise SourceChanged
            source = np.frombuffer(_resolved(data, tensor), out.dtype)
            target[...] = as_strided(source, target.shape, [s * out.itemsize for s in strides])


def _squeezed(items: Any, sizes: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(item for item, size in zip(items, sizes, strict=True) if size != 1)


def _opaque(dtype: str) -> np.dtype[Any]:
    width = dtypes.lookup(dtype).size_bytes
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")


def _boxes(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    if 0 in shape:
        return
    axis = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) <= most)
    if axis == 0:
        yield (0,) * len(shape), shape
        return
    rest = shape[axis:]
    step = most // math.prod(rest)
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for at in range(0, shape[axis - 1], step):
            size = min(step, shape[axis - 1] - at)
            yield (*outer, at, *(0,) * len(rest)), (*(1,) * len(outer), size, *rest)


def _resolved(data: bytes, tensor: Tensor) -> bytes:
    """Apply the conjugation and negation that torch had put off."""
    if not tensor.lazy:
        return data
    dtype = dtypes.lookup(tensor.dtype)
    words = np.frombuffer(data, f"<u{dtype.word_bytes}").copy()
    sign = words.dtype.type(1 << (8 * dtype.word_bytes - 1))
    if "neg" in tensor.lazy:
        words = words ^ sign if dtype.floats else -words
    if "conj" in tensor.lazy and tensor.dtype.startswith("complex"):
        words[1::2] ^= sign
    return words.tobytes()


# Exponent bits and bias of the one-byte floats.
_SMALL_FLOATS = {
    "float8_e4m3fn": (4, 7),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2": (5, 15),
    "float8_e5m2fnuz": (5, 16),
}


def to_numbers(data: bytes, dtype: str) -> Any:
    """Decode elements as float64, with two for a complex one.

    Returns None for a dtype that cannot be read so.
    """
    bits = dtypes.lookup(dtype).floats
    with np.errstate(invalid="ignore"):
        if dtype == "bfloat16":
            return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").astype(np.float64)
        if dtype in _SMALL_FLOATS and bits:
            return _small_float_table(*_SMALL_FLOATS[dtype], bits)[np.frombuffer(data, "u1")]
        if bits and bits.width_bytes > 1:
            return np.frombuffer(data, f"<f{bits.width_bytes}").astype(np.float64)
    plain = "uint8" if dtype == "bool" else dtype.removeprefix("q")
    if plain in ("int8", "uint8") or plain.removeprefix("u") in ("int16", "int32", "int64"):
        return np.frombuffer(data, plain).astype(np.float64)
    return None


def _small_float_table(
    exponent_bits: int, bias: int, bits: dtypes.FloatBits
) -> NDArray[np.float64]:
    code, fraction_bits = np.arange(256), 7 - exponent_bits
    exponent = (code & 0x7F) >> fraction_bits
    fraction = (code % (1 << fraction_bits)) / (1 << fraction_bits)
    scale = 2.0 ** (np.maximum(exponent, 1) - bias)
    table: NDArray[np.float64] = (fraction + (exponent > 0)) * scale
    if bits.infinity:
        table[code & 0x7F == bits.infinity] = np.inf
        table[code & 0x7F > bits.infinity] = np.nan
    table[list(bits.nans)] = np.nan
    table[128:] *= -1
    return table
