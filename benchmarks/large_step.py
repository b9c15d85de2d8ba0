"""The host's work in steps of 65M tokens, with simulated engines behind the real services.

python -m benchmarks.large_step [--prompts N]

Three overlapped steps of 512 prompts x 16 samples x 8,000 tokens go to a learner of 8 ranks. One group of the first
is held back until the second is sampled too, so that the orchestrator holds both. It is killed as the third step's
sampling ends, and takes that step's groups from its store.
"""

import argparse
import contextlib
import shutil
import tempfile
import threading
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub import hf_hub_download

from benchmarks import limits
from benchmarks.speed.machine import resident
from benchmarks.speed.workloads import MODEL
from oarlock.records.run_folder import RunFolder
from oarlock.tools.audit.run import audit
from oarlock_common.errors import OarlockError
from oarlock_common.serving import rpc
from oarlock_common.serving.cluster import orchestrator_address
from tests.support.jobs import Job, write_jsonl
from tests.support.models import build_model
from tests.support.processes import Processes

SAMPLES, TOKENS, RANKS = 16, 8000, 8
ENGINES = {"slots": 16, "generate_s": 2}  # About a million tokens a second.
ENVIRONMENT = {
    "OARLOCK_LEARNER_ENGINE": "tests.support.large_engines:CollatingLearner",
    "OARLOCK_ROLLOUT_ENGINE": "tests.support.large_engines:LongRollout",
    "OARLOCK_FAULT_HOOK": "tests.support.fault_points:timing_hook",
}


class Stalls(threading.Thread):
    """Times health checks of the orchestrator, which its event loop answers."""

    def __init__(self, run: Path) -> None:
        super().__init__(daemon=True)
        self._run = run
        self.longest_s = 0.0

    def run(self) -> None:
        while True:
            with (
                contextlib.suppress(OarlockError, grpc.RpcError),
                rpc.channel(orchestrator_address(str(self._run)), api=grpc) as channel,
            ):
                while True:
                    started = time.monotonic()
                    health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                    self.longest_s = max(self.longest_s, time.monotonic() - started)
                    time.sleep(0.02)
            time.sleep(0.05)


def model_in(folder: Path) -> Path:
    """A tiny model with a real tokenizer."""
    build_model(folder, "llama", vocab_size=49152, max_position_embeddings=16384)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    return folder


def times(job: Job, event: str, step: int) -> list[float]:
    return [each["at"] for each in job.journal(event) if each["step"] == step]


def report_idle(job: Job, step: int, since: str, title: str, tokens: int, limit: float) -> None:
    start = max(times(job, since, step - (since == "committed")))
    logged, received, first = (max(times(job, event, step)) for event in ("logged", "received", "first pass"))
    print(
        f"{title}: {first - start:.2f} s until every rank has its first pass. Logging {logged - start:.2f}, sending "
        f"{received - logged:.2f} (loopback alone: {8 * tokens / limit:.2f}), planning {first - received:.2f}."
    )


def main(folder: Path, processes: Processes, prompts: int) -> None:
    loopback, tokens = limits.loopback(), prompts * SAMPLES * TOKENS
    rates = {"memory copy": limits.memory_copy(), "fresh shared memory": limits.fresh_shared_memory()}
    rates |= {"disk": limits.disk(folder), "loopback": loopback}
    print("GB/s at best:", ", ".join(f"{name} {rate / 1e9:.2f}" for name, rate in rates.items()), flush=True)
    job = Job(folder, model_in(folder / "model"), processes, fake=True)
    write_jsonl(folder / "train.jsonl", [{"prompt": f"{i}" + " and more" * 100} for i in range(3 * prompts)])
    settings = [f"train.batch_size={prompts}", f"rollout.group_size={SAMPLES}", f"rollout.max_new_tokens={TOKENS}"]
    settings += [f"data.max_length={TOKENS + 256}", "rollout.max_staleness=1", f"learner.ranks={RANKS}"]
    settings += ["learner.micro_batch_tokens=32768", "timeouts.slow_s=3600"]
    job.faults.at("generating", "straggle")
    run, stalls = job.start(*settings, script=ENGINES, env=ENVIRONMENT), Stalls(job.output)
    stalls.start()

    def wait_for_groups(count: int) -> None:
        run.wait_for(lambda: time.sleep(0.3) or len(job.journal("group_stored")) >= count)

    wait_for_groups(2 * prompts - 1)
    time.sleep(2)
    (folder / "released").touch()
    wait_for_groups(3 * prompts - prompts // 32)
    first = psutil.Process(job.pid("orchestrator"))
    peak, cpu_s, before_s = resident(first.pid)[1], sum(first.cpu_times()[:2]), stalls.longest_s
    service_peak = resident(job.pid("learner-0"))[1]
    stalls.longest_s = 0
    first.kill()
    run.wait_for(lambda: time.sleep(0.3) or times(job, "first pass", 3))
    restarted_peak = resident(job.pid("orchestrator"))[1]
    run.finish()

    print(f"{tokens / 1e6:.1f}M tokens a step. The orchestrator takes {cpu_s / 3:.0f} s of CPU for each.")
    print(f"Its peak memory is {peak / 2**30:.2f} GiB, and {restarted_peak / 2**30:.2f} GiB after the restart.")
    print(
        f"The learner's service takes {service_peak / 2**30:.2f} GiB, beside {8 * tokens / 2**30:.2f} that is shared."
    )
    print(f"The longest wait for its event loop is {before_s:.2f} s, and {stalls.longest_s:.2f} s from the restart on.")
    report_idle(job, 1, "group_stored", "After the last score", tokens, loopback)
    report_idle(job, 2, "committed", "After a commit, with the next step sampled", tokens, loopback)
    report_idle(job, 3, "group_stored", "After the last score, once restarted", tokens, loopback)
    size = RunFolder(job.output).samples(1).stat().st_size
    print(
        f"The log takes {size / tokens:.1f} bytes a token: {size / rates['disk']:.2f} s of the disk, as groups finish."
    )
    assert sum(each["tokens"] for each in job.journal("last pass")) == 3 * tokens
    started = time.monotonic()
    audit(RunFolder(job.output))
    print(f"The audit passes, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=512)
    with tempfile.TemporaryDirectory() as scratch, Processes() as everything:
        main(Path(scratch), everything, parser.parse_args().prompts)
