"""Runs checks in a worker process, which is replaced after an error, a crash or a hang so that the rest still run."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from oarlock_common.errors import describe
from oarlock_common.process.environment import NO_TELEMETRY, mismatched_packages
from oarlock_learner.gpu_check.catalogue import Bench, Check, CheckFailed, CheckSkipped
from oarlock_learner.gpu_check.report import Result

LONGEST_CHECK_S = 240.0
_MOST_LEFT_BYTES = 4 << 30  # DeepSpeed does not always free an engine that is dropped.


def run_checks(checks: Sequence[Check], bench: Bench, log: Path, seconds: float) -> Iterator[Result]:
    """Yields a result for each check, in order, and ends within `seconds`."""
    context = multiprocessing.get_context("spawn")
    deadline = time.monotonic() + seconds
    left = list(checks)
    while left and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(left, bench, log, theirs))
        worker.start()
        theirs.close()
        try:
            is_fit = True
            while left and is_fit:
                start = time.monotonic()
                status, detail, is_fit = _next_outcome(ours, min(LONGEST_CHECK_S, deadline - start))
                yield Result(left.pop(0).name, status, detail, time.monotonic() - start)
        finally:
            with contextlib.suppress(ProcessLookupError):  # It may not have made its process group yet.
                os.killpg(cast(int, worker.pid), signal.SIGKILL)
            worker.kill()
            worker.join()
    for check in left:
        yield Result(check.name, "FAILED", "not run, for want of time. Raise --minutes, or use --only", 0)


def _next_outcome(pipe: Connection, seconds: float) -> tuple[str, str, bool]:
    """Returns a status, its detail, and whether the worker can take another check."""
    if not pipe.poll(max(0, seconds)):
        return "FAILED", f"not finished after {seconds:.0f} s", False
    try:
        return pipe.recv()
    except EOFError:
        return "FAILED", "its process died. See the log", False


def _work(checks: Sequence[Check], bench: Bench, log: Path, pipe: Connection) -> None:
    os.setpgid(0, 0)  # So that the commands which it starts end with it.
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.modules.update(dict.fromkeys(mismatched_packages()))  # type: ignore[arg-type]
    os.environ.update(NO_TELEMETRY, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(rank_environment(bench))
    for check in checks:
        print(f"== {check.name}", flush=True)
        outcome = _outcome(check, bench)
        sys.stdout.flush()
        pipe.send(outcome)
        if not outcome[-1]:
            return


def rank_environment(bench: Bench) -> dict[str, str]:
    """Returns the variables that make this process a learner's only rank."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), "1"),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "DS_ACCELERATOR": bench.device,
        "OARLOCK_GANG_STORE": f"file://{bench.scratch}/store-{os.getpid()}",
    }


def _outcome(check: Check, bench: Bench) -> tuple[str, str, bool]:
    from torch.nn import functional

    linear = functional.linear
    try:
        module = importlib.import_module(f"{check.package}.{check.group}")
        status = "passed"
        detail = getattr(module, check.function)(bench, **check.arguments)
    except CheckSkipped as reason:
        status = "skipped"
        detail = str(reason)
    except CheckFailed as measured:
        status = "FAILED"
        detail = str(measured)
    except Exception as error:  # After a CUDA error, every later call in this process would fail.
        traceback.print_exc()
        return "FAILED", describe(error), False
    finally:
        functional.linear = linear  # ZeRO-3 patches it permanently, which would affect the plain baseline too.
    return status, detail, bench.device == "cpu" or _bytes_left() < _MOST_LEFT_BYTES


def _bytes_left() -> int:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()
