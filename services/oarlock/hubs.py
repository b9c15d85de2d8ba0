"""Fetches models and datasets from Hugging Face or ModelScope, into those clients' own caches."""

import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def cache_folder() -> Path:
    return Path(os.environ.get("OARLOCK_CACHE") or "~/.cache/oarlock").expanduser().absolute()


def download_model(name: str, hub: str, weights: bool) -> Path:
    """The model's folder. Without `weights`, it need hold only the configuration and the tokenizer."""
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name, allow_patterns=[*_SMALL_FILES, *(_WEIGHTS[:1] if weights else [])], ignore_patterns=["*/*"]
        )
    )


class HubDataset:
    def __init__(self, name: str, hub: str) -> None:
        self.name, self.files = name, list[str]()

    def download(self, files: list[str]) -> Path:
        raise NotImplementedError
