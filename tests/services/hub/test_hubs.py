"""The real clients against a stand-in. They read their environment on import, so each run is a process."""

import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.hub.hubs import download_model
from oarlock_common.errors import InputError
from tests.support.hub import Hub

CLIENT = """
import json, os, sys
from urllib.parse import urlsplit

port, strays = urlsplit(os.environ["HF_ENDPOINT"]).port, []

def only_the_stand_in(event, arguments):
    address = {"socket.getaddrinfo": arguments[:2], "socket.connect": arguments[-1:] and arguments[-1]}.get(event)
    if address and tuple(address) != ("127.0.0.1", port):
        strays.append(address)
        raise OSError("not the stand-in")

sys.addaudithook(only_the_stand_in)
sys.modules["torch"] = None

from oarlock.data.rows import open_data
from oarlock.hub.hubs import download_model
from oarlock_common.errors import InputError
from tests.support.settings import make_settings

hub, answers = sys.argv[1], {}
for key, asked in json.loads(sys.argv[2]).items():
    try:
        if "weights" in asked:
            answers[key] = sorted(path.name for path in download_model(hub=hub, **asked).glob("[!.]*"))
        else:
            answers[key] = list(open_data(make_settings(hub=hub, data=asked), "eval" if "eval" in asked else "train"))
    except InputError as error:
        answers[key] = str(error)
assert not strays, strays
print(json.dumps(answers))
"""
CARD = """---
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: main/test-*
- config_name: other
  data_files: other.csv
---
# Sums
"""
MIXED = [{"a": "42"}, {"a": 42}, {"a": "2024-01-02"}, {"a": 1.5}]


def parquet(*values):
    pq.write_table(pa.table({"a": list(values)}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def server():
    with Hub() as hub:
        sums = {
            "README.md": CARD,
            "main/train-00000-of-00002.parquet": parquet(1, 2),
            "main/train-00001-of-00002.parquet": parquet(3),
            "main/test-00000-of-00001.parquet": parquet(4),
            "other.csv": "a,b\n007,N/A\n",
            "extra/train [v2].jsonl": "\n".join(map(json.dumps, MIXED)),
            "extra/test.jsonl": '{"a": "held out"}',
        }
        hub.add("dataset", "org/sums", sums)
        small = dict.fromkeys(["config.json", "tokenizer.json", "onnx/config.json"], "{}")
        hub.add("model", "org/new", small | {"model.safetensors": "new", "pytorch_model.bin": "old"})
        hub.add("model", "org/old", small | {"pytorch_model.bin": "old"})
        yield hub
    assert hub.unknown == []


@pytest.fixture(params=["huggingface", "modelscope"])
def ask(request, server, tmp_path):
    def run(offline=False, **asked):
        done = subprocess.run(
            [sys.executable, "-c", CLIENT, request.param, json.dumps(asked)],
            env=server.environment(tmp_path) | {"HF_HUB_OFFLINE": str(int(offline))},
            cwd=request.config.rootpath,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert "%|" not in done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.slow
def test_models_and_data_are_fetched(ask, server):
    got = ask(
        small={"name": "org/new", "weights": False},
        new={"name": "org/new", "weights": True},
        old={"name": "org/old", "weights": True},
        no_model={"name": "org/none", "weights": True},
        train={"train": "org/sums", "config": "main"},
        test={"train": "org/sums", "eval": "org/sums", "config": "main"},
        other={"train": "org/sums", "config": "other"},
        at={"train": "org/sums@extra"},
        directory={"train": [{"path": "org/sums", "directory": "extra", "split": "test"}]},
        file={"train": "org/sums@other.csv"},
        no_config={"train": "org/sums"},
        no_split={"train": "org/sums", "config": "main", "train_split": "dev"},
        no_directory={"train": "org/sums@none"},
        no_data={"train": "org/none"},
    )
    assert got["small"] == ["config.json", "tokenizer.json"]
    assert got["new"] == ["config.json", "model.safetensors", "tokenizer.json"]
    assert got["old"] == ["config.json", "pytorch_model.bin", "tokenizer.json"]
    assert "org/none is not a folder here, and could not be fetched" in got["no_model"]
    assert got["train"] == [{"a": 1}, {"a": 2}, {"a": 3}]
    assert got["test"] == [{"a": 4}]
    assert got["other"] == got["file"] == [{"a": "007", "b": "N/A"}]
    assert got["at"] == MIXED
    assert got["directory"] == [{"a": "held out"}]
    assert "Set data.config to one of: main, other" in got["no_config"]
    assert "Its splits are: test, train" in got["no_split"]
    assert "Its folders with data are: extra, main" in got["no_directory"]
    assert "org/none is not a file here, and could not be fetched" in got["no_data"]
    assert all(f"session_id/{'0' * 32}" in agent for agent in server.agents if "session_id" in agent)


@pytest.mark.slow
def test_the_cache_serves_offline_but_never_half_a_split(ask, server):
    warm = {
        "model": {"name": "org/new", "weights": True},
        "small": {"name": "org/old", "weights": False},
        "first": {"train": [{"path": "org/sums", "config": "main", "limit": 2}]},
    }
    online = ask(**warm)
    assert online["first"] == [{"a": 1}, {"a": 2}]
    assert [path for path in server.fetched if "/" in path] == ["main/train-00000-of-00002.parquet"]
    server.agents.clear()
    cold = {
        "weights": {"name": "org/old", "weights": True},
        "no_model": {"name": "org/none", "weights": False},
        "half": {"train": "org/sums", "config": "main"},
        "no_data": {"train": "org/none"},
    }
    offline = ask(offline=True, **warm, **cold)
    assert {key: offline[key] for key in warm} == online
    for key in cold:
        assert "is not in the cache, while offline mode is on" in offline[key]
    assert server.agents == []
    server.repos.clear()
    assert ask(first=warm["first"]) == {"first": online["first"]}


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(InputError, match="the `modelscope` extra"):
        download_model("org/new", "modelscope", weights=False)
