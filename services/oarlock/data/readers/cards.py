"""Reads a dataset card: the `configs` that a dataset's README.md declares in its YAML front matter."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

import yaml

from oarlock_common.errors import InputError

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Card:
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the card in `folder`. A README that is absent, or is not a dataset card, gives no configurations."""
        # Not huggingface_hub's `metadata_load`, which finds no card if a byte is not UTF-8 or a space follows `---`.
        try:
            text = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
            matter = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
            configs = yaml.safe_load(matter[1])["configs"] if matter else []
            return cls({str(config["config_name"]): config for config in configs})
        except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
            return cls()

    def splits(self, dataset: str, name: str | None, files: list[str]) -> dict[str | None, list[str]]:
        """Returns a configuration's files by split. All are under None if the card leaves splits to the file names."""
        config = self._config(dataset, name)
        top = str(config.get("data_dir") or "")
        entries = config.get("data_files") or "**"
        if isinstance(entries, dict):
            entries = [{"split": split, "path": path} for split, path in entries.items()]
        found: dict[str | None, list[str]] = {}
        for entry in _as_list(entries):
            split, patterns = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
            if split is None and config.get("data_files"):
                split = "train"
            chosen = found.setdefault(None if split is None else str(split), [])
            for pattern in _as_list(patterns):
                chosen += filter(_glob(str(PurePosixPath(top, str(pattern)))).fullmatch, files)
        return {split: list(dict.fromkeys(chosen)) for split, chosen in found.items()}

    def _config(self, dataset: str, name: str | None) -> dict[str, Any]:
        if name is None:
            defaults = (key for key, config in self.configs.items() if config.get("default") or len(self.configs) == 1)
            name = next(defaults, "default")
        if name not in self.configs:
            raise InputError(
                f"{dataset} has no configuration {name!r}. Set data.config to one of: {', '.join(self.configs)}."
            )
        return self.configs[name]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _glob(pattern: str) -> re.Pattern[str]:
    """Compiles a glob pattern. In `fnmatch`, `*` crosses folders, and fsspec's `glob_translate` refuses `**.json`."""
    parts = re.findall(r"\*\*/?|\[[\w-]+\]|.", pattern)
    return re.compile("".join(_WILDCARDS.get(part) or (part if len(part) > 1 else re.escape(part)) for part in parts))
