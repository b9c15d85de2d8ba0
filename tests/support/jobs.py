"""A job in a folder of its own, with ways to run it and to read what it leaves."""

import json
import os
import signal

import pyarrow.parquet as pq
import yaml

from oarlock import client
from oarlock_common.errors import UnavailableError
from tests.support.fault_points import Faults
from tests.support.processes import FAKE_ENGINES, wait_until
from tests.support.services import read_journal

# Varies with every answer, so that no group is tied.
REWARD = """
import zlib

def score(completion):
    return zlib.crc32(completion.encode()) % 1000 / 1000
"""


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Job:
    def __init__(self, folder, model, processes, fake):
        self.folder, self.output, self._processes, self._fake = folder, folder / "run", processes, fake
        self.cluster = self.output  # Where its orchestrator is announced.
        self.faults = Faults(folder / "faults")
        self.env = {"XDG_STATE_HOME": str(folder / "state-home")}
        write_jsonl(folder / "train.jsonl", [{"prompt": f"What is {i} + 2?", "answer": str(i + 2)} for i in range(10)])
        write_jsonl(folder / "test.jsonl", [{"prompt": f"What is {i} + 3?", "answer": str(i + 3)} for i in range(3)])
        (folder / "reward.py").write_text(REWARD)
        settings = {
            "kind": "grpo",
            "model": str(model),
            "output_dir": "run",
            "data": {"train": "train.jsonl", "max_length": 256},
            "reward": {"use": "reward.py:score", "workers": 1},
            "rollout": {"group_size": 4, "max_new_tokens": 12},
            "train": {"steps": 3, "batch_size": 4},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(settings))

    def as_sft(self, **data):
        settings = yaml.safe_load((self.folder / "job.yaml").read_text())
        del settings["reward"], settings["rollout"]
        settings["data"] |= {"eval": "test.jsonl", **data}
        (self.folder / "job.yaml").write_text(yaml.safe_dump(settings | {"kind": "sft"}))
        return self

    def preview(self, *overrides):
        lines = self.command("preview", "job.yaml", "--json", *overrides).finish().stdout.splitlines()
        return [json.loads(line) for line in lines]

    def evaluations(self, output="run"):
        return read_jsonl(self.folder / output / "eval.jsonl")

    def command(self, *arguments, script=None, env=None, **streams):
        fakes = {**FAKE_ENGINES, "FAKE_SCRIPT": json.dumps(script or {}), "FAKE_JOURNAL": str(self.folder / "journal")}
        env = {**(fakes if self._fake else {}), **self.faults.environment, **self.env, **(env or {})}
        return self._processes.oarlock(*arguments, cwd=self.folder, env=env, **streams)

    def start(self, *overrides, **options):
        return self.command("run", "job.yaml", *overrides, **options)

    def run(self, *overrides, status=0, **options):
        command = self.start(*overrides, **options).finish(status)
        assert command.descendants() == []
        return command

    def metrics(self, output="run"):
        return read_jsonl(self.folder / output / "metrics.jsonl")

    def samples(self, step, output="run"):
        return pq.read_table(self.folder / output / "samples" / f"step-{step:06d}.parquet").to_pylist()

    def rows_by_step(self, output="run"):
        steps = [line["step"] for line in self.metrics(output)]
        return [list(dict.fromkeys(sample["row"] for sample in self.samples(step, output))) for step in steps]

    def journal(self, event):
        return read_journal(self.folder, event)

    def step(self, output="run"):
        path = self.folder / output / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def pid(self, service_id):
        return wait_until(lambda: self.service(service_id))["pid"]

    def kill(self, service_id):
        os.kill(self.pid(service_id), signal.SIGKILL)

    def service(self, service_id):
        return next((s for s in (self.status() or {}).get("services", ()) if s["id"] == service_id), None)

    def waiting_for(self):
        return "".join(job["waiting_for"] or "" for job in (self.status() or {}).get("jobs", ()))

    def status(self):
        try:
            return client.status(str(self.cluster), timeout_s=2) if self.cluster.is_dir() else None
        except UnavailableError:
            return None
