"""One real service on its own, called as an orchestrator would call it."""

import json
import sys

import grpc

from oarlock_common.serving.network import free_port
from oarlock_common.serving.rpc import CHANNEL_OPTIONS
from tests.support.processes import FAKE_ENGINES


def start_service(processes, role, folder, script=None, real=False, env=None):
    """Returns a channel to it. It belongs to no cluster, so it takes calls without having registered."""
    port = free_port()
    fakes = {**FAKE_ENGINES, "FAKE_SCRIPT": json.dumps(script or {}), "FAKE_JOURNAL": str(folder / "journal")}
    arguments = (sys.executable, "-m", f"oarlock_{role}", json.dumps({"port": port}))
    processes.start(*arguments, env={**({} if real else fakes), **(env or {})})
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", options=CHANNEL_OPTIONS)
    grpc.channel_ready_future(channel).result(120)
    return channel


def read_journal(folder, event):
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]
