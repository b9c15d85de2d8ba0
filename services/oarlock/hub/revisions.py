"""Pins the revision (commit) of each Hub repository that a run reads, so that a resume ignores later commits."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

_SNAPSHOT = re.compile(r".*/(?P<kind>model|dataset)s--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_PREFIX = "hub/"


@dataclass
class Revisions:
    """The Hub commits that a run has pinned. `entries` are stored among the fingerprints of its inputs."""

    entries: dict[str, str] = field(default_factory=dict)
    # Whether a model with no entry is fetched with its `consolidated*.safetensors`, as the first release did.
    consolidated_by_default: bool = False

    @classmethod
    def among(cls, inputs: dict[str, str], consolidated_by_default: bool) -> "Revisions":
        return cls({key: value for key, value in inputs.items() if key.startswith(_PREFIX)}, consolidated_by_default)

    def commit(self, kind: str, name: str) -> str | None:
        return self.entries.get(f"{_PREFIX}{kind}/{name}")

    def note_snapshot(self, folder: Path | str, replace: bool = True) -> None:
        """Records the commit that a folder in Hugging Face's cache holds. Any other folder is passed over."""
        if found := _SNAPSHOT.fullmatch(str(folder)):
            key = f"{_PREFIX}{found['kind']}/{found['name'].replace('--', '/')}"
            if replace or key not in self.entries:
                self.entries[key] = found["commit"]

    def has_consolidated(self, name: str) -> bool:
        """Whether the model's fingerprint covers `consolidated*.safetensors`, which must then be fetched too."""
        noted = self.entries.get(f"{_PREFIX}consolidated/{name}")
        return self.consolidated_by_default if noted is None else noted == "yes"

    def note_consolidated(self, name: str, is_present: bool) -> None:
        self.entries[f"{_PREFIX}consolidated/{name}"] = "yes" if is_present else "no"

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Within this context, the thread's downloads use these commits, and newly fetched ones are recorded."""
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)


_in_force: ContextVar[Revisions | None] = ContextVar("revisions", default=None)


def revisions_in_force() -> Revisions:
    return _in_force.get() or Revisions()
