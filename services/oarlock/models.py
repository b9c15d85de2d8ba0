"""Finds a model's folder, so that every service reads the same files."""

import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from oarlock_common.errors import InputError, describe
from oarlock_common.files import hash_file

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: dict[str, Any]
    fingerprint: str  # Of the weights.

    @property
    def context_length(self) -> int | None:
        config = self.config.get("text_config", self.config)
        return config.get("max_position_embeddings") or config.get("n_positions")

    @property
    def stop_token_ids(self) -> set[int]:
        """The end tokens that the model's own files name."""
        generation = self.path / "generation_config.json"
        found = [
            self.config.get("eos_token_id"),
            _read_json(generation).get("eos_token_id") if generation.exists() else None,
        ]
        return {
            token for value in found for token in (value if isinstance(value, list) else [value]) if token is not None
        }


def resolve_model(name: str) -> ModelFolder:
    """`name` is an absolute path, or a Hub name."""
    path = Path(name) if Path(name).is_absolute() else _download(name)
    if not (path / "config.json").is_file():
        problem = "has no config.json" if path.is_dir() else "is not a folder"
        raise InputError(f"model: {name} {problem}. Give a Hugging Face model folder, or a Hub name.")
    weights = _weights_in(path)
    if not weights:
        raise InputError(f"model: {name} has no weights (*.safetensors or pytorch_model*.bin).")
    config = _read_json(path / "config.json")
    if config.get("quantization_config"):
        raise InputError(f"model: {name} is quantised, and cannot be trained. Use its unquantised original.")
    return ModelFolder(path, config, xxhash.xxh3_128_hexdigest("".join(map(hash_file, weights)).encode()))


def _weights_in(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHTS if (files := sorted(folder.glob(pattern)))), [])


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    log.info("Fetching %s", name)
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        # The first is asked for twice, since a snapshot can come back without its largest file.
        for weights in (_WEIGHTS[0], *_WEIGHTS):
            path = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, weights], ignore_patterns=["*/*"]))
            if _weights_in(path):
                break
    except Exception as error:
        raise InputError(
            f"model: {name} is not a folder here, and could not be fetched from the Hub. Check the name, the "
            f"network and HF_TOKEN. ({describe(error).splitlines()[0]})"
        ) from None
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read as a JSON object: {error}.") from None
