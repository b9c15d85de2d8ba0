"""`oarlock up`, `run` and `down` on Ray. The command may exit at any time, and the services keep running."""

import asyncio
import contextlib
import json
import logging
import math
import os
import socket
import sys
import time
from pathlib import Path

import ray

from oarlock.client import Client
from oarlock.jobs.placement import reward_device
from oarlock.launch import standing
from oarlock.launch.cluster_file import ClusterSettings
from oarlock.launch.planning import planned
from oarlock.launch.ray_cluster import keeper, survey
from oarlock.launch.ray_cluster.plan import RUNTIME_ENV, SUPERVISOR, Plan, Record, namespace
from oarlock.launch.ray_cluster.workers import remove_workers
from oarlock.orchestrator.monitoring.job_log import read_page
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock.plan import RUN_ANYWAY
from oarlock.plan.hardware import FreeDevices
from oarlock.records.run_folder import RunFolder
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError, OarlockError, UnavailableError, describe
from oarlock_common.process import devices
from oarlock_common.serving import trust
from oarlock_common.serving.cluster import is_address
from oarlock_common.serving.service import bind_address
from oarlock_common.tasks import StopSignals
from oarlock_protos.v1.orchestrator_pb2 import Device

_HEAD = "node:__internal_head__"
_POLL_S = 0.25
_START_S = 600
_PLACE_S = 60
_ANSWER_S = 15


def _connect(address: str, home: Path) -> str:
    """Joins a Ray cluster and returns its GCS address. It never starts a new Ray instance, as `local` would."""
    if address != "auto" and not is_address(address):
        raise InputError(f"Ray's address must be `auto` or HOST:PORT, as for `ray start --address`; got {address!r}.")
    try:
        if address != "auto":  # Ray would try for a quarter of an hour.
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), timeout=10).close()
        ray.init(address, namespace=namespace(home), logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address}. Run this on one of its nodes, or through `ray job submit`. "
            f"({describe(error).splitlines()[0]})"
        ) from None
    return ray.get_runtime_context().gcs_address


def _for_the_job(cluster: ClusterSettings, options: OrchestratorOptions) -> tuple[ClusterSettings, OrchestratorOptions]:
    """Plans the job for the GPUs that Ray has free, and sizes the cluster to that plan."""
    assert options.job
    given_nodes = cluster.learner_nodes if "learner_nodes" in cluster.model_fields_set else None
    gpus = [] if cluster.gpus is False else survey.free_gpus()
    hardware = FreeDevices(gpus, can_share=False, learner_nodes=given_nodes, head=Device(kind="cpu", host="the head"))
    job, is_planned = planned(options.job, hardware, may_grow=True)
    nodes = hardware.nodes_for(job.learner.ranks) if gpus else min(cluster.learner_nodes, job.learner.ranks)
    needed = job.services_needed()
    sizes = {
        "learners": 1,
        "rollout": needed["rollout"],
        "reward": needed["reward"],
        "learner_nodes": nodes,
        "gpus_per_learner": math.ceil(job.learner.ranks / nodes),
        "companions": len(job.auxiliary_ranks),
        "gpus_per_companion": max(job.auxiliary_ranks.values(), default=1),
        "gpus_per_replica": job.rollout.tensor_parallel_size,
        "gpus_per_reward": cluster.gpus_per_reward or int(bool(reward_device(job))),
        "log_mb": job.storage.log_mb,
        "max_rollout": cluster.max_rollout if job.traits.needs_replicas else None,
    }
    return cluster.model_copy(update=sizes), options.model_copy(update={"job": job, "planned": is_planned})


def _launch(cluster: ClusterSettings, options: OrchestratorOptions) -> bool:
    """Starts the supervisor on Ray's head node. Returns False if it is already running."""
    home = options.home
    if "runtime_resources" in home.parts:
        raise InputError(
            f"{home} is in a Ray job's working_dir, of which each node has its own copy. Give a folder that all share."
        )
    address = _connect(cluster.ray or "auto", home)
    if SUPERVISOR in keeper.running():
        return False
    head = next(node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"])
    bind_address(options.model_copy(update={"host": head["NodeManagerAddress"]}))
    if options.job:
        cluster, options = _for_the_job(cluster, options)
        RunFolder(home).claim().close()
    else:
        standing.make_folders(home)
    # The worker group may be scaled to zero, and the head has no GPU; so also go by which torch is installed.
    gpus = bool(ray.cluster_resources().get("GPU")) or not devices.torch_is_cpu_only()
    plan = Plan(
        cluster=cluster, orchestrator=options, gpus=gpus if cluster.gpus is None else cluster.gpus, gcs_address=address
    )
    environment = {
        RUNTIME_ENV: json.dumps(dict(ray.get_runtime_context().runtime_env)),
        **{name: os.environ.get(name, "") for name in (trust.VARIABLE, RUN_ANYWAY)},
    }
    Record(home).begin(address)
    module = f"{__package__}.supervise"
    on_the_head = {"num_cpus": 0, "resources": {_HEAD: 0.001}}
    keeper.start(SUPERVISOR, module, plan.model_dump_json(), environment, home / "logs", **on_the_head)
    return True


def up(cluster: ClusterSettings) -> bool:
    """Starts a cluster on Ray, and returns False if it was already up.

    Services that Ray has no room for yet are not waited for.
    """
    options = cluster.orchestrator_options()
    if not _launch(cluster, options):
        return False
    home = options.home
    deadline = time.monotonic() + _START_S
    while (missing := standing.missing_services(home, cluster.services)) != []:
        if (status := Record(home).exit_status) is not None:
            raise standing.failure_to_start(home, status)
        if missing:
            deadline = min(deadline, time.monotonic() + _PLACE_S)
        if time.monotonic() > deadline:
            if not missing:
                raise OarlockError(f"The orchestrator has not come up. See {home / 'logs'}, and `ray status`.")
            print(f"Ray has yet to start: {', '.join(missing)}. `ray status` shows what it lacks.", file=sys.stderr)
            break
        time.sleep(_POLL_S)
    return True


def run(job: JobSettings, allow_changes: bool, cluster: ClusterSettings) -> int:
    """Runs a job on Ray, shows its progress until it ends, and returns its exit status."""
    options = cluster.orchestrator_options().model_copy(update={"job": job, "allow_changes": allow_changes})
    log = options.home / "logs" / f"{SUPERVISOR}.log"
    offset = log.stat().st_size if log.exists() else 0
    if not _launch(cluster, options):
        print("The job is already running on Ray, with the settings that it was started with.", file=sys.stderr)
    return asyncio.run(_follow(options.home, log, offset))


async def _follow(home: Path, log: Path, offset: int) -> int:
    record = Record(home)
    signals = StopSignals()
    stopping = False
    deadline = time.monotonic() + _START_S  # For the first output, or for a reply to a request to stop.
    while True:
        status = record.exit_status
        text, offset = read_page(log, offset)
        print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if text or (offset and not signals.asked.is_set()):
            deadline = math.inf
        if text:
            continue
        if status is not None:
            print(record.results.read_text(), end="")
            return status and (signals.status or status)
        if signals.is_hangup:  # The terminal was closed, which is no reason to stop.
            return signals.status
        if signals.asked.is_set() and not stopping:
            with contextlib.suppress(UnavailableError), Client(home) as client:
                client.shutdown()
                stopping = True
            deadline = math.inf if stopping else min(deadline, time.monotonic() + _ANSWER_S)
        if time.monotonic() > deadline:
            remove(home)
            raise OarlockError(f"The job does not answer, and was taken off Ray. Can Ray's head write to {home}?")
        await asyncio.sleep(_POLL_S)


def remove(home: Path) -> None:
    """Forcibly removes a cluster's actors from Ray, for when its orchestrator does not answer."""
    record = Record(home)
    if not ray.is_initialized():
        _connect(record.address, home)
    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor(SUPERVISOR))
    remove_workers(home)
    record.end(1)
