"""Nothing that a release offered to users' programs has gone. `surface-COMMIT.txt` lists what each offered."""

import subprocess
import sys
from pathlib import Path

import pytest

from oarlock_common.released_paths import todays_path
from tests.support.surface import surface


@pytest.mark.parametrize("released", sorted(Path(__file__).parent.glob("surface-*.txt")), ids=lambda path: path.stem)
def test_every_released_command_key_call_field_series_and_python_name_is_still_there(released):
    today, lines = surface(), released.read_text().splitlines()
    moved = (f"module {todays_path(line[7:]) or line[7:]}" if line.startswith("module ") else line for line in lines)
    assert [line for line in moved if line not in today] == []


@pytest.mark.parametrize(
    "program",
    [
        "from oarlock.job_file import load_job as old; from oarlock.jobs.job_file import load_job as new",
        "from oarlock import run_folder as old; from oarlock.records import run_folder as new",
        "import oarlock.audit.records as old; import oarlock.tools.audit.records as new",
        "import oarlock_learner.sender as old; import oarlock_learner.weight_sync.sender as new",
    ],
)
def test_a_released_import_path_gives_todays_object_in_a_new_process(program):
    subprocess.run([sys.executable, "-c", f"{program}; assert old is new"], check=True)
