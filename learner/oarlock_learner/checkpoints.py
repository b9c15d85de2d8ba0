"""A checkpoint's manifest, which says what wrote the folder and lets damage be found before it is loaded."""

import json
from pathlib import Path

from oarlock_common.errors import InputError, OarlockError
from oarlock_common.files import hash_file, sync
from oarlock_common.settings import LearnerSettings
from oarlock_protos.v1.common_pb2 import WeightsVersion

FORMAT = 1
MANIFEST = "checkpoint.json"


def seal(folder: Path, version: WeightsVersion, learner: LearnerSettings) -> None:
    """Flushes the ranks' files, which is slow enough to want a thread, and adds the manifest."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        sync(path)
    manifest = {
        "format": FORMAT,
        "step": version.step,
        "weights_hash": version.hash,
        "learner": learner.checkpoint_layout(),
        "files": {str(path.relative_to(folder)): hash_file(path) for path in files},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def verify(folder: Path, learner: LearnerSettings) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(f"The checkpoint {folder} was written by a later Oarlock. Upgrade to load it.")
        for name, value in learner.checkpoint_layout().items():
            if (saved := manifest["learner"][name]) != value:
                raise InputError(
                    f"The checkpoint {folder} was written with learner.{name}={saved} and cannot be loaded with "
                    f"{value}. Set it back, or start a new run from the exported model."
                )
        for name, expected in manifest["files"].items():
            if hash_file(folder / name) != expected:
                raise ValueError(f"{name} has changed since it was written")
    except (OSError, ValueError, KeyError) as error:
        raise OarlockError(f"The checkpoint {folder} is damaged: {error}.") from None
