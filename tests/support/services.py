"""One real service on its own, called as an orchestrator would call it."""

import json

import grpc

from oarlock_common.rpc import CHANNEL_OPTIONS
from tests.support.processes import FAKE_ENGINES, free_port


def start_service(processes, role, folder, script=None):
    """Returns a channel to it. Its cluster is a folder with no orchestrator, for which it just waits."""
    port = free_port()
    env = {**FAKE_ENGINES, "FAKE_SCRIPT": json.dumps(script or {}), "FAKE_JOURNAL": str(folder / "journal")}
    processes.oarlock("service", role, "--cluster", folder, "--port", port, env=env)
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", options=CHANNEL_OPTIONS)
    grpc.channel_ready_future(channel).result(120)
    return channel


def read_journal(folder, event):
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]
