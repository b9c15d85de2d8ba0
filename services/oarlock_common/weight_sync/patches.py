"""Lossless delta compression for weight sync: a patch is the difference between two versions of a bucket.

A small learning rate changes few 16-bit weights in a step, and those by little. A patch is zlib over two lists: the
gaps between the 16-bit words that changed (32 bits each), and by how much each did (modulo 2**16). Each list is
little-endian and stored one byte plane at a time, so that the high bytes, which are nearly all alike, cost nothing.
"""

import zlib

import numpy as np

from oarlock_common.errors import OarlockError

_GAP = np.dtype("<u4")
_WORD = np.dtype("<u2")
_CHANGE_BYTES = _GAP.itemsize + _WORD.itemsize
# Beyond this share of changed words, a patch takes longer to make than it saves on a fast network.
MOST_CHANGED = 0.125


def make(old: memoryview, new: memoryview) -> bytes | None:
    """Returns the patch from `old` to `new`, or None if `new` is better sent whole."""
    if len(old) != len(new) or len(new) % _WORD.itemsize:
        return None
    before = np.frombuffer(old, _WORD)
    after = np.frombuffer(new, _WORD)
    differs = before != after
    if np.count_nonzero(differs) > MOST_CHANGED * len(after):
        return None
    changed = np.flatnonzero(differs)
    lists = (np.diff(changed, prepend=0).astype(_GAP), after[changed] - before[changed])
    patch = zlib.compress(b"".join(each.view(np.uint8).reshape(-1, each.itemsize).T.tobytes() for each in lists), 1)
    return patch if len(patch) < len(new) else None


def apply(patch: memoryview | bytes, bucket: memoryview) -> None:
    """Applies a patch to `bucket` in place. The wrong base gives wrong weights, which the version's hash then shows."""
    try:
        words = np.frombuffer(bucket, _WORD)
        raw = zlib.decompressobj().decompress(patch, _CHANGE_BYTES * len(words) + 1)
        places = np.frombuffer(raw, np.uint8).reshape(_CHANGE_BYTES, len(raw) // _CHANGE_BYTES)
        gaps, changes = (np.ascontiguousarray(each.T) for each in np.split(places, [_GAP.itemsize]))
        words[np.cumsum(gaps.view(_GAP)[:, 0], dtype=np.int64)] += changes.view(_WORD)[:, 0]
    except (zlib.error, ValueError, IndexError) as error:
        raise OarlockError(f"The weights arrived damaged: a patch cannot be applied ({error}).") from None
