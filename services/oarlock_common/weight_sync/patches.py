"""Lossless delta compression for weight sync: a patch is the difference between two versions of a bucket.

A small learning rate changes few 16-bit weights in a step, and those by little. Weights are compared four at a time,
as 64-bit words. A patch is one Zstandard frame, of:

- the number of words that changed, in four bytes;
- the gaps between them, in three bytes each;
- four bits for each, which say which of its weights changed;
- by how much each such weight did, plus 128, modulo 2**16.

Numbers are little-endian. A list has one byte plane after another, so its high bytes, being alike, cost nothing.
"""

import numpy as np
import zstandard

from oarlock_common.errors import OarlockError

_WORD = np.dtype("<u8")
_WEIGHT = np.dtype("<u2")
_IN_A_WORD = _WORD.itemsize // _WEIGHT.itemsize
_GAP_BYTES = 3
_BIAS = 128
_BLOCK_WORDS = 1 << 16  # So many stay in a core's cache.
# Beyond this share of changed words, which a fifth of the weights gives, a patch saves too little for its time.
_MOST_CHANGED = 0.6
# The planes have no repeats worth finding, so this leaves nearly all the work to the entropy coder.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


def make(old: memoryview, new: memoryview) -> bytes | None:
    """Returns the patch from `old` to `new`, or None if `new` is better sent whole."""
    if len(old) != len(new) or len(new) % _WORD.itemsize or not 0 < len(new) // _WORD.itemsize <= 256**_GAP_BYTES:
        return None
    all_before = np.frombuffer(old, _WORD)
    all_after = np.frombuffer(new, _WORD)
    places, masks, changes = [], [], []
    count = 0
    for start in range(0, len(all_after), _BLOCK_WORDS):
        before = all_before[start : start + _BLOCK_WORDS]
        after = all_after[start : start + _BLOCK_WORDS]
        [changed] = (before != after).nonzero()
        count += len(changed)
        if count > _MOST_CHANGED * (start + len(after)):
            return None
        differences = after.take(changed).view(_WEIGHT) - before.take(changed).view(_WEIGHT)
        places.append(changed.astype(np.uint32) + start)
        masks.append(differences != 0)
        changes.append(differences.take(masks[-1].nonzero()[0]))
    gaps = np.diff(np.concatenate(places), prepend=np.uint32(0))
    planes = [
        *_planes(gaps, _GAP_BYTES),
        np.packbits(np.concatenate(masks)),
        *_planes(np.concatenate(changes) + _BIAS, _WEIGHT.itemsize),
    ]
    frame = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compressobj()
    parts = [frame.compress(count.to_bytes(4, "little"))]
    for plane in planes:  # Each gets a code of its own.
        parts += [frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    patch = b"".join([*parts, frame.flush()])
    return patch if len(patch) < len(new) else None


def _planes(numbers: np.ndarray, width: int) -> list[np.ndarray]:
    return [(numbers >> 8 * byte).astype(np.uint8) for byte in range(width)]


def _numbers(planes: np.ndarray, width: int, kind: np.dtype) -> np.ndarray:
    lowest, *others = planes.reshape(width, len(planes) // width).astype(kind)
    for byte, plane in enumerate(others, 1):
        lowest |= plane << 8 * byte
    return lowest


def apply(patch: memoryview | bytes, bucket: memoryview) -> None:
    """Applies a patch to `bucket` in place. The wrong base gives wrong weights, which the version's hash then shows."""
    try:
        words = np.frombuffer(bucket, _WORD)
        raw = zstandard.ZstdDecompressor().stream_reader(patch).read(2 * len(bucket) + 4)
        [count] = np.frombuffer(raw, "<u4", 1).tolist()
        if count > len(words):
            raise ValueError(f"it changes {count} of {len(words)} words")
        edges = np.cumsum([4, _GAP_BYTES * count, -(-_IN_A_WORD * count // 8)])
        _, gaps, masks, changes = np.split(np.frombuffer(raw, np.uint8), edges)
        changed = np.cumsum(_numbers(gaps, _GAP_BYTES, np.dtype(np.uint32)), dtype=np.intp)
        [within] = np.unpackbits(masks).view(bool).nonzero()
        weights = words.take(changed).view(_WEIGHT)
        weights[within] += _numbers(changes, _WEIGHT.itemsize, _WEIGHT) - _BIAS
        words[changed] = weights.view(_WORD)
    except (zstandard.ZstdError, ValueError, IndexError) as error:
        raise OarlockError(f"The weights arrived damaged: a patch cannot be applied ({error}).") from None
