"""A model folder's weight files, and its config under a job's overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from oarlock_common.files import hash_file

WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")


def weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in WEIGHT_PATTERNS if (files := sorted(folder.glob(pattern)))), [])


def weights_fingerprint(folder: Path) -> str:
    """Returns a hash of the model's weight files, which it reads in full."""
    return xxhash.xxh3_128_hexdigest("".join(map(hash_file, weight_files(folder))).encode())


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns config.json's entries with `model_overrides` applied. A sub-config, such as `text_config`, is merged."""
    result = dict(config)
    for name, value in overrides.items():
        is_sub_config = name.endswith("_config") and isinstance(value, dict) and isinstance(config.get(name), dict)
        result[name] = with_overrides(config[name], value) if is_sub_config else value
    return result
