"""The dashboard's HTTP routes: its static files and its JSON API."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from oarlock.records.run_folder import RunFolder
from oarlock.web.history import History
from oarlock.web.samples import read_samples
from oarlock_common.errors import InputError
from oarlock_common.serving.metrics_server import Route
from oarlock_protos.v1.orchestrator_pb2 import StatusReply

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_RUNS_IN_MEMORY = 8

Query = Mapping[str, str]


def as_json(make: Callable[[Query], Any]) -> Route:
    return lambda query: ("application/json", json.dumps(make(query)).encode())


def routes(status: Callable[[], StatusReply]) -> dict[str, Route]:
    """Returns the dashboard's routes by path. Only the folders of the jobs in `status` can be read."""
    history = functools.lru_cache(_RUNS_IN_MEMORY)(History)

    def folder(query: Query) -> RunFolder:
        for job in status().jobs:
            if job.id == query.get("job"):
                return RunFolder(Path(job.output_dir))
        raise InputError("There is no such job.")

    def state(query: Query) -> dict[str, Any]:
        return MessageToDict(status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

    def samples(query: Query) -> dict[str, Any]:
        return read_samples(folder(query), _number(query, "step"), query.get("order", ""), _number(query, "offset"))

    files = {f"/{path.name}": functools.partial(_file, path) for path in _STATIC.iterdir() if path.suffix in _TYPES}
    return {
        **files,
        "/": files["/index.html"],
        "/api/state": as_json(state),
        "/api/history": as_json(lambda query: history(folder(query)).report()),
        "/api/samples": as_json(samples),
    }


def _file(path: Path, query: Query) -> tuple[str, bytes]:
    return f"{_TYPES[path.suffix]}; charset=utf-8", path.read_bytes()


def _number(query: Query, name: str) -> int:
    text = query.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"{name} must be a whole number.")
    return int(text)
