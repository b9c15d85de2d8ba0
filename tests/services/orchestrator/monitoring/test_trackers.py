"""A job outlives the failure of its tracker."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import PYTHON_PATH

TRACK = """
import logging, pathlib
from oarlock.state.ledger import Ledger
from oarlock.orchestrator.monitoring.trackers import Trackers
from oarlock.records.run_folder import RunFolder
from tests.support.settings import make_settings

logging.basicConfig()
folder = RunFolder(pathlib.Path.cwd())
trackers = Trackers(make_settings(track={"wandb": True}), folder, Ledger(folder.root / "ledger"))
trackers.record("train", {"step": 1, "loss": 0.125})
trackers.close()
"""
KEY = "0123456789" * 4


@pytest.mark.slow
def test_a_run_that_wandb_refuses_is_logged_offline(http_server, tmp_path):
    pytest.importorskip("wandb")
    http_server.answer = lambda _: (401, json.dumps({"errors": [{"message": "user is not logged in"}]}).encode(), {})
    environment = {
        "PYTHONPATH": PYTHON_PATH,
        "HOME": str(tmp_path),
        "WANDB_BASE_URL": http_server.url,
        "WANDB_API_KEY": KEY,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_INIT_TIMEOUT": "20",
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), http_server.url),  # So that nothing else can be reached.
    }
    done = subprocess.run([sys.executable, "-c", TRACK], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert http_server.requests and "so it is logged offline" in done.stderr and KEY not in done.stderr
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in record.read_bytes()
