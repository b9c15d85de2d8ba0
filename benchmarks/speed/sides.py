"""Runs a workload on either trainer, in processes of its own."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed import workloads
from benchmarks.speed.machine import Peaks, run_measured
from benchmarks.speed.workloads import GROUP_SIZE, Workload, read_rows
from oarlock_common.process import devices
from oarlock_common.process.environment import child_environment, cpu_engine_environment

ON_GPU = devices.detect()[0].kind == "cuda"
MAX_LENGTH = 1280

_UNPADDED = {"pad_to_multiple_of": None}
_VLLM = {"use_vllm": True, "vllm_max_model_length": MAX_LENGTH, **_UNPADDED}
TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {
        **{f"generate-{n}": {"per_device_train_batch_size": n, **_UNPADDED} for n in (1, 2, 4, 8, 32)},
        "batching-2": {"per_device_train_batch_size": 2, "use_transformers_continuous_batching": True, **_UNPADDED},
        **{f"vllm-{n}": {"per_device_train_batch_size": n, **_VLLM} for n in (2, 8, 32)},
    },
    "sft": {
        f"padding-free-{n}": {"per_device_train_batch_size": n, "padding_free": True, "max_length": None, **_UNPADDED}
        for n in (1, 2, 4, 8, 16)
    },
}
# TRL gets the allocator's settings that Oarlock gives its own engines. Without the rest, vLLM would hold a core back
# and take a share of all the machine's memory.
_TRL_ON_CPU = {
    "GLIBC_TUNABLES": cpu_engine_environment()["GLIBC_TUNABLES"],
    "THP_MEM_ALLOC_ENABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_CPU_KVCACHE_SPACE": "2",
}
_LONG_TAIL = {"OARLOCK_ROLLOUT_ENGINE": "tests.support.long_tail_engine:LongTailVllmEngine"}


@dataclass(frozen=True)
class Result:
    trainer: str
    steps: list[dict[str, Any]]  # Each has `seconds`, and of those, `generation`, `passes` and `update`.
    peaks: Peaks
    learner_bytes: int
    seconds: float  # From the command to its end, with the model saved.


def _environment() -> dict[str, str]:
    environment = child_environment()
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    return {**environment, "PYTHONPATH": path, "OMP_NUM_THREADS": str(devices.cpu_cores())}


def run_trl(work: Workload, folder: Path, setting: str) -> Result:
    folder.mkdir(parents=True)
    (folder / "workload.json").write_text(json.dumps(dataclasses.asdict(work)))
    module = "benchmarks.speed.trl_trainer"
    command = [sys.executable, "-m", module, str(folder), json.dumps(TRL_SETTINGS[work.kind][setting])]
    environment = {**({} if ON_GPU else _TRL_ON_CPU), "VLLM_HOST_IP": "127.0.0.1", **_environment()}
    started = time.monotonic()
    peaks = run_measured(command, environment, folder / "log", ON_GPU)
    return Result(
        f"TRL, {setting}", read_rows(folder / "steps.jsonl"), peaks, peaks.of(module), time.monotonic() - started
    )


def run_oarlock(work: Workload, folder: Path, overrides: Sequence[str] = ()) -> Result:
    folder.mkdir(parents=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in work.rows))
    job = {
        "kind": work.kind,
        "model": work.model,
        "output_dir": str(folder / "run"),
        "seed": work.seed,
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False, "max_length": MAX_LENGTH},
        "train": {"steps": work.steps, "batch_size": work.batch_size, "lr": work.lr, "schedule": work.schedule},
        "learner": {"dtype": work.dtype},
        "checkpoint": {"every": 0},
    }
    if work.kind == "grpo":
        job["reward"] = {"use": f"{workloads.__file__}:{work.reward}"}
        job["rollout"] = {"group_size": GROUP_SIZE, "max_new_tokens": work.max_new_tokens, "max_staleness": 0}
    (folder / "job.yaml").write_text(json.dumps(job))
    command = [sys.executable, "-m", "oarlock", "run", str(folder / "job.yaml"), *overrides]
    started = time.monotonic()
    peaks = run_measured(command, _environment() | (_LONG_TAIL if work.has_long_tail else {}), folder / "log", ON_GPU)
    seconds = time.monotonic() - started
    steps = [
        line | {phase: line.get(f"{phase}_seconds", 0) for phase in ("generation", "passes", "update")}
        for line in read_rows(folder / "run" / "metrics.jsonl")
    ]
    return Result("Oarlock", steps, peaks, peaks.of("oarlock_learner.service.rank"), seconds)
