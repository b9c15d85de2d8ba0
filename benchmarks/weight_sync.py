"""Each stage of a weight sync, beside this machine's limit for it: python -m benchmarks.weight_sync [--billions N]

The weights are random bf16 values in tensors of 64 MiB. Both ends share this process, and the machine's cores. A step
moves values at random places by 1 or 2 in the last place. Last, 32 real replica services take smaller weights.
"""

import argparse
import asyncio
import contextlib
import os
import re
import subprocess
import tempfile
import time
import types
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import limits
from benchmarks.speed.machine import resident
from oarlock.tools.credentials import make_credentials
from oarlock_common.serving import trust
from oarlock_common.weight_sync import patches, weights
from oarlock_learner.weight_sync.host_tensors import WeightStream
from oarlock_learner.weight_sync.sender import send
from oarlock_learner.weight_sync.snapshots import Snapshot, Snapshots
from oarlock_protos.v1.common_pb2 import TensorSpec
from oarlock_protos.v1.rollout_pb2 import ReceiveWeightsRequest
from tests.support.channel import Staging
from tests.support.jobs import Job
from tests.support.models import build_model
from tests.support.processes import Processes

FIRST_RELEASE = "91bf1e8"
TENSOR_VALUES = 32 << 20
RELAYED_BYTES = 64 << 20
ROUNDS = 3


class Model:
    def __init__(self, values: float) -> None:
        self._rng = np.random.default_rng(0)
        count = -(-int(values) // TENSOR_VALUES)
        self.tensors = [self._rng.integers(1 << 16, size=TENSOR_VALUES, dtype=np.uint16) for _ in range(count)]
        self.size = 2 * count * TENSOR_VALUES

    def step(self, share: float) -> None:
        places = self._rng.choice(TENSOR_VALUES, int(share * TENSOR_VALUES), replace=False)
        places.sort()
        moves = self._rng.choice(np.array([1, 2, -1, -2]).astype(np.uint16), len(places))
        for tensor in self.tensors:
            tensor[places] += moves

    def stream(self, gathers: bool = False) -> WeightStream:
        """With `gathers`, each tensor is copied on its way, as from a GPU."""
        spec = {"dtype": "bfloat16", "shape": [TENSOR_VALUES], "size_bytes": 2 * TENSOR_VALUES}
        specs = [TensorSpec(name=str(number), **spec) for number in range(len(self.tensors))]
        return WeightStream(specs, ((each.copy() if gathers else each).view(np.uint8).data for each in self.tensors))


def first_release_make() -> Callable[[memoryview, memoryview], bytes]:
    module = types.ModuleType("patches")
    exec(subprocess.check_output(["git", "show", f"{FIRST_RELEASE}:services/oarlock_common/patches.py"]), vars(module))
    return module.make


@contextlib.contextmanager
def timed(results: dict[str, float], name: str) -> Iterator[None]:
    """Keeps the shortest time under each name."""
    started = time.perf_counter()
    yield
    results[name] = min(time.perf_counter() - started, results.get(name, np.inf))


def report_copies(model: Model, snapshots: Snapshots) -> None:
    before = resident(os.getpid())[0]
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    for step in range(3):
        model.step(0.01)
        snapshots.take(step, model.stream(gathers=True), with_patches=True)
    print(f"Copies in the sender's memory, with patches: {(resident(os.getpid())[1] - before) / model.size:.2f}")


def report_patches(model: Model, snapshots: Snapshots, share: float) -> None:
    old, seconds, sizes = snapshots.take(0, model.stream()).data, {}, {}
    model.step(share)
    new = [
        each[at : at + weights.BUCKET_BYTES]
        for each in model.stream().data
        for at in range(0, len(each), weights.BUCKET_BYTES)
    ]
    before = [old[at : at + size] for at, size in weights.bucket_extents(model.stream().specs)]
    ways = {"first": (first_release_make(), 1), "one": (patches.make, 1), "all": (patches.make, weights.THREADS)}
    for name in ("one", "all", "first", "one", "all"):
        make, threads = ways[name]
        with timed(seconds, name), ThreadPoolExecutor(threads) as pool:
            sizes[name] = sum(map(len, pool.map(make, before, new)))
    first, one, every = (model.size / seconds[name] / 1e9 for name in ways)
    print(
        f"Making patches at {share:.0%}: {one:.2f} GB/s on one core, {one / first:.1f} times the {first:.2f} of "
        f"{FIRST_RELEASE}, and {every:.2f} on {weights.THREADS}. They are 1/{model.size / sizes['one']:.0f} of the "
        f"weights (1/{model.size / sizes['first']:.0f})."
    )


async def deliver(snapshot: Snapshot, replica: Staging) -> None:
    transfer = replica.transfer()

    async def receive() -> None:
        async with replica.sources.staged(ReceiveWeightsRequest(weights=snapshot.manifest, transfer=transfer)):
            pass

    await asyncio.gather(send(snapshot, transfer, 60), receive())


async def report_syncs(model: Model, snapshots: Snapshots, keys: Path) -> None:
    seconds: dict[str, float] = {}
    replicas = {}
    for name, folder in [("without credentials", ""), ("with credentials", str(keys))] * (1 + ROUNDS):
        os.environ[trust.VARIABLE] = folder
        replicas[name] = replica = replicas.get(name) or Staging()
        with timed(seconds, "snapshot and hash"):
            snapshot = snapshots.take(0, model.stream())
        with timed(seconds, f"whole, {name}"):
            await deliver(snapshot, replica)
        del snapshot
        await asyncio.sleep(0.1)
    for share in (0.01, 0.1):
        model.step(share)
        with timed(seconds, f"snapshot, hash and patches at {share:.0%}"):
            snapshot = snapshots.take(0, model.stream(), with_patches=True)
        with timed(seconds, f"patches at {share:.0%}, with credentials"):
            await deliver(snapshot, replica)
        del snapshot
    del os.environ[trust.VARIABLE]
    print("A transfer includes staging and the hash.")
    for name, each in seconds.items():
        print(f"  {name}: {each:.2f} s, {model.size / each / 1e9:.2f} GB/s")
    secured, plain = (seconds[f"whole, {each} credentials"] for each in ("with", "without"))
    print(f"With credentials, a whole transfer takes {secured / plain:.2f} times as long.")


def learners_bytes(folder: Path, model: Path, replicas: int) -> float:
    """Returns the bytes that leave the learner in one sync to replicas that each need a copy of their own."""
    folder.mkdir()
    with Processes() as processes:
        job = Job(folder, model, processes, fake=True)
        job.env["OARLOCK_RUN_ANYWAY"] = "1"  # The plan counts the memory of real engines.
        holds = [job.faults.at("training", "hold", step=step) for step in (1, 2)]
        settings = (f"rollout.replicas={replicas}", "rollout.shared_memory=false", "timeouts.lease_s=120")
        run, totals = job.start(*settings, "train.steps=2", script={"ballast": RELAYED_BYTES}), []
        for version, hold in enumerate(holds):

            def are_synced(version: int = version) -> bool:
                time.sleep(0.5)
                services = (job.status() or {}).get("services", [])
                return sum(s["role"] == "rollout" and s["version"] == str(version) for s in services) == replicas

            run.wait_for(are_synced)
            with urllib.request.urlopen(job.service("learner-0")["metrics_url"]) as page:
                totals += map(
                    float, re.findall(r"^oarlock_learner_weight_bytes_total (.*)", page.read().decode(), re.M)
                )
            hold.release()
        run.finish()
    return totals[1] - totals[0]


def main(folder: Path, billions: float, replicas: int) -> None:
    rates = {"memory copy": limits.memory_copy(), "loopback": limits.loopback(), "cipher": limits.cipher()}
    print("GB/s at best:", ", ".join(f"{name} {rate / 1e9:.2f}" for name, rate in rates.items()))
    model, snapshots = Model(billions * 1e9), Snapshots()
    print(f"{model.size / 2e9:.2f}B parameters, {model.size / 1e9:.2f} GB")
    report_copies(model, snapshots)
    for share in (0.01, 0.1):
        report_patches(model, snapshots, share)
    make_credentials(folder / "keys")
    asyncio.run(report_syncs(model, snapshots, folder / "keys"))
    del model, snapshots
    if replicas > 1:
        tiny = build_model(folder / "model", "llama")
        one, many = (learners_bytes(folder / str(count), tiny, count) for count in (1, replicas))
        print(f"For {replicas} replicas, {many / one:.2f} times as many bytes leave the learner as for one.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--billions", type=float, default=1)
    parser.add_argument("--replicas", type=int, default=32)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
