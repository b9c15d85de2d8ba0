"""Every random choice in a job is derived from its seed, so no generator state has to be saved."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Returns a 62-bit seed for `purpose`, the same on every machine and unrelated to that of any other purpose."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *purpose))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2
