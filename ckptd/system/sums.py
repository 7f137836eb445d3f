"""The two checks of a chunk's bytes.

BLAKE3 says which bytes these are, whoever sends them. The fast sum, XXH3-128, costs a tenth as
much and finds any accidental damage, but one who wanted to could make other bytes with the same.
"""

from blake3 import blake3
from xxhash import xxh3_128

from ckptd.types.manifest import Chunk

FAST_SUM_BYTES = 16


def fast_sum(data: bytes | memoryview) -> bytes:
    return xxh3_128(data).digest()  # `xxh3_128_digest` holds the GIL in some releases


def matches(chunk: Chunk, data: bytes | memoryview, *, is_from_lister: bool = False) -> bool:
    """Whether these are the chunk's bytes.

    The fast sum is enough for bytes from the daemon that listed the chunk, which could as well
    have listed another digest. The digest has the last word, so a damaged sum costs only time.
    """
    if is_from_lister and chunk.fast_sum and fast_sum(data) == chunk.fast_sum:
        return True
    return blake3(data).digest() == chunk.digest
