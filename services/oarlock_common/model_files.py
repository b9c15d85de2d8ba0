"""A model folder's weight files."""

from pathlib import Path

import xxhash

from oarlock_common.files import hash_file

WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")


def weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in WEIGHT_PATTERNS if (files := sorted(folder.glob(pattern)))), [])


def weights_fingerprint(folder: Path) -> str:
    """Reads all of them."""
    return xxhash.xxh3_128_hexdigest("".join(map(hash_file, weight_files(folder))).encode())
