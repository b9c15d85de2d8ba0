"""A checkpoint's manifest, which says what wrote the folder and lets damage be found before it is loaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from oarlock_common.errors import DamagedError, InputError
from oarlock_common.files import hash_file, sync
from oarlock_common.learner_settings import LearnerSettings
from oarlock_common.settings import JobSettings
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


def seal(folder: Path, step: int, weights_hash: str, loaded: LoadLearnerRequest) -> None:
    """Flushes the ranks' files, which is slow enough to want a thread, and adds the manifest."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        sync(path)
    manifest = {
        "format": FORMAT,
        "step": step,
        "weights_hash": weights_hash,
        "settings": json.loads(loaded.job.settings_json),
        "model_dir": loaded.job.model_dir,
        "model_fingerprint": loaded.job.model_fingerprint,
        "stop_token_ids": list(loaded.job.stop_token_ids),
        "probe_token_ids": list(loaded.probe_token_ids),
        "files": {str(path.relative_to(folder)): hash_file(path) for path in files},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def read(folder: Path) -> Checkpoint:
    """Also checks every file against its hash."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest.pop("format") > FORMAT:
            raise InputError(f"The checkpoint {folder} was written by a later Oarlock. Upgrade to load it.")
        for name, expected in manifest.pop("files").items():
            if hash_file(folder / name) != expected:
                raise ValueError(f"{name} has changed since it was written")
        return Checkpoint(**{**manifest, "settings": JobSettings.model_validate(manifest["settings"])})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"The checkpoint {folder} is damaged: {error}.") from None


def verify(folder: Path, learner: LearnerSettings) -> None:
    """Raises unless this learner can load it."""
    for name, saved in read(folder).settings.learner.checkpoint_layout().items():
        if saved != (wanted := learner.checkpoint_layout()[name]):
            raise InputError(
                f"The checkpoint {folder} was written with learner.{name}={saved} and cannot be loaded with "
                f"{wanted}. Set it back, or start a new run from `oarlock export`."
            )
