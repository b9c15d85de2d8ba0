"""What a resumed run fetches. The Hub's client reads its environment on import, so each start is a process."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.hub import Hub
from tests.support.processes import PYTHON_PATH

# Reads a job's inputs as the orchestrator does, and records them with one step.
START = """
import json, pathlib, sys
sys.modules["torch"] = None

from oarlock.data.order import Cursor
from oarlock.jobs.job_file import build_job
from oarlock.orchestrator.sources.inputs import read_inputs
from oarlock.state.ledger import Ledger
from oarlock.records.run_folder import RunFolder
from oarlock.jobs.scorers import scorer_of

job = {"kind": "sft", "model": "org/model", "output_dir": "run", "data": {"train": "org/rows"}}
settings = build_job(job, [])
folder = RunFolder(pathlib.Path(settings.output_dir))
folder.state.mkdir(parents=True, exist_ok=True)
ledger = Ledger(folder.ledger)
inputs = read_inputs(settings, scorer_of(settings), ledger.started)
ledger.record_settings(settings.model_dump_json(), inputs.fingerprints, {})
if not ledger.last_logged():
    ledger.record_intent(1, "hash", 0.1, Cursor(), [0], {}, {})
print(json.dumps({"folder": str(inputs.model.path), **{k: inputs.fingerprints[k] for k in ("model", "data")}}))
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tiny_model):
    small = {path.name: path.read_bytes() for path in tiny_model().iterdir() if path.suffix != ".safetensors"}
    with Hub() as server:

        def commit(version):
            weights = {"model-00001-of-00001.safetensors": version, "consolidated.safetensors": f"whole {version}"}
            server.add("model", "org/model", small | weights)
            server.add("dataset", "org/rows", {"train.jsonl": json.dumps({"prompt": "Q", "response": version})})

        server.commit = commit
        commit("first")
        yield server
    assert server.unknown == []


@pytest.fixture
def start(hub, tmp_path):
    def run(machine="a", code=START):
        environment = hub.environment(tmp_path / machine) | {"PYTHONPATH": PYTHON_PATH}
        done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout) | {"stderr": done.stderr.decode()}

    return run


def fingerprints(started):
    return started["model"], started["data"]


def test_a_resumed_run_gets_the_commits_that_it_began_with(hub, start):
    first = start()
    hub.commit("second")
    assert fingerprints(start(machine="with an empty cache")) == fingerprints(first)
    assert "consolidated.safetensors" not in hub.fetched

    hub.commits.clear()
    hub.commit("second")
    newest = start(machine="after the history was squashed")
    assert newest["stderr"].count("no longer has the commit") == 2
    assert not {*fingerprints(newest)} & {*fingerprints(first)}


def test_a_run_of_the_first_release_gets_its_commit_and_both_copies_of_the_weights(hub, start, tmp_path):
    as_first_release = START.replace(
        "inputs = read_inputs(",
        "import oarlock.hub.hubs; oarlock.hub.hubs._CONSOLIDATED = 'nothing'\ninputs = read_inputs(",
    ).replace(
        "settings.model_dump_json(), inputs.fingerprints,",
        "settings.model_dump_json(exclude={'unset'}), {k: v for k, v in inputs.fingerprints.items() if '/' not in k},",
    )
    first = start(code=as_first_release)
    assert "consolidated.safetensors" in hub.fetched
    (checkpoint := tmp_path / "run/checkpoints/step-000001").mkdir(parents=True)
    (checkpoint / "checkpoint.json").write_text(json.dumps({"model_dir": first["folder"]}))
    hub.commit("second")
    assert start(machine="b")["model"] == first["model"]
    shutil.rmtree(checkpoint)
    assert start(machine="c")["model"] == first["model"]
