"""A checkpoint's manifest, which records the settings that wrote it and file hashes to detect corruption."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock_common.config.learner_settings import LearnerSettings
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import DamagedError, InputError
from oarlock_common.files import for_each_file, hash_file, sync, writing
from oarlock_protos.v1.learner_pb2 import LoadLearnerRequest

FORMAT = 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    weights_hash: str
    settings: JobSettings
    model_dir: str
    model_fingerprint: str
    stop_token_ids: list[int]
    probe_token_ids: list[int]


def files_in(folder: Path) -> list[str]:
    """The names of the files under `folder`, relative to it."""
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]


def sync_and_hash(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Returns the hashes of the new files `names`, after an fsync of every file in the folder.

    All are synced because only this machine can flush what it wrote.
    """
    with writing(folder):
        for_each_file(sync, [folder / name for name in files_in(folder)])
        return _hashes(folder, names)


def hash_stored(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Returns the hashes of some of a checkpoint's files. Raises DamagedError if one cannot be read."""
    with _reading(folder):
        return _hashes(folder, names)


def _hashes(folder: Path, names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, for_each_file(hash_file, [folder / name for name in names]), strict=True))


def seal(
    folder: Path, step: int, weights_hash: str, loaded: LoadLearnerRequest, hashes: Mapping[str, str] | None = None
) -> None:
    """Writes a checkpoint's manifest. Without `hashes`, it first syncs and hashes the files, which is slow."""
    if hashes is None:
        hashes = sync_and_hash(folder, files_in(folder))
    manifest = {
        "format": FORMAT,
        "step": step,
        "weights_hash": weights_hash,
        "settings": json.loads(loaded.job.settings_json),
        "model_dir": loaded.job.model_dir,
        "model_fingerprint": loaded.job.model_fingerprint,
        "stop_token_ids": list(loaded.job.stop_token_ids),
        "probe_token_ids": list(loaded.probe_token_ids),
        "files": dict(sorted(hashes.items())),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"The checkpoint {folder} is damaged: {error}.") from None


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest.pop("format") > FORMAT:
        raise InputError(f"The checkpoint {folder} was written by a later Oarlock. Upgrade to load it.")
    return manifest


def listed_files(folder: Path) -> list[str]:
    """The names of the files that the manifest has hashes for."""
    with _reading(folder):
        return list(_manifest(folder)["files"])


def read(folder: Path, hashes: Mapping[str, str] | None = None) -> Checkpoint:
    """Reads a checkpoint's manifest, and checks every file against its hash.

    `hashes` has the files' current hashes, if they were computed elsewhere.
    """
    with _reading(folder):
        manifest = _manifest(folder)
        expected = manifest.pop("files")
        found = _hashes(folder, list(expected)) if hashes is None else hashes
        for name in expected:
            if found[name] != expected[name]:
                raise ValueError(f"{name} has changed since it was written")
        return Checkpoint(**{**manifest, "settings": JobSettings.model_validate(manifest["settings"])})


def verify(folder: Path, learner: LearnerSettings, hashes: Mapping[str, str] | None = None) -> None:
    """Raises unless the checkpoint is intact and a learner with these settings can load it."""
    for name, saved in read(folder, hashes).settings.learner.checkpoint_layout().items():
        if saved != (wanted := learner.checkpoint_layout()[name]):
            raise InputError(
                f"The checkpoint {folder} was written with learner.{name}={saved} and cannot be loaded with "
                f"{wanted}. Set it back, or start a new run from `oarlock export`."
            )
