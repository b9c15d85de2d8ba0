"""The files in deploy/ pass their validators, and the command lines in them complete a job as plain processes."""

import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from oarlock.jobs.job_file import load_job
from oarlock.launch.cluster_file import load_cluster
from oarlock.plan.hardware import RunningServices, identical_gpus
from oarlock.plan.job import make_plan
from oarlock.plan.report import as_json
from oarlock_common.serving.network import free_port
from oarlock_protos.v1.orchestrator_pb2 import Device, ServiceInfo
from tests.support.configs import config_folder
from tests.support.network import Network
from tests.support.processes import FAKE_ENGINES, ROOT, wait_until
from tests.support.soundness import assert_sound

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose" / "compose.yaml").read_text())["services"]
LISTED = yaml.safe_load((DEPLOY / "kubernetes" / "kustomization.yaml").read_text())["resources"]
OBJECTS = [each for name in LISTED for each in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())]
PODS = [each["spec"]["template"]["spec"] for each in OBJECTS if "template" in each.get("spec", {})]
CONTAINERS = {pod["containers"][0]["name"]: pod["containers"][0] for pod in PODS}
ROLES = ("orchestrator", "learner", "rollout", "reward")
SBATCH = DEPLOY / "slurm" / "oarlock.sbatch"


def test_kubernetes_objects_fit_the_schema_and_name_only_what_exists():
    assert {*LISTED, "kustomization.yaml", "infiniband"} == set(os.listdir(DEPLOY / "kubernetes"))
    bootstrap, ray = yaml.safe_load_all((DEPLOY / "ray" / "kuberay.yaml").read_text())
    groups = [ray["spec"]["headGroupSpec"], *ray["spec"]["workerGroupSpecs"]]
    ray_pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **each["template"]} for each in groups]
    for each in (*OBJECTS, bootstrap, *ray_pods):
        kubernetes_validate.validate(each, "1.33", strict=True)
    for pod in (*PODS, *(each["spec"] for each in ray_pods)):
        mounted = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted - {"state"} == {volume["name"] for volume in pod["volumes"]}
    assert load_cluster(DEPLOY / "ray" / "cluster-large.yaml").learner_nodes == 2


def test_kubernetes_and_ray_have_a_learner_on_four_gpus_and_two_replicas_on_two():
    gpus = {name: each["resources"].get("limits", {}).get("nvidia.com/gpu", 0) for name, each in CONTAINERS.items()}
    assert gpus == {"orchestrator": 0, "learner": 4, "rollout": 2, "reward": 0}
    assert [each["spec"]["minReplicas"] for each in OBJECTS if each["kind"] == "HorizontalPodAutoscaler"] == [2]
    ray = load_cluster(DEPLOY / "ray" / "cluster.yaml")
    assert (ray.learner_nodes, ray.gpus_per_learner, ray.rollout, ray.gpus_per_replica) == (1, 4, 2, 2)


def gigabytes(quantity):
    return int(quantity[:-2]) * {"Gi": 2**30, "Ti": 2**40}[quantity[-2:]] / 1e9


def test_the_usual_job_as_written_fits_the_pods_and_the_volume(tmp_path):
    paths = [f"model={config_folder(tmp_path, 'Qwen2.5-7B-Instruct')}", f"output_dir={tmp_path / 'run'}"]
    gpus = identical_gpus(8, 80 * 10**9, per_node=8).devices
    replicas = [ServiceInfo(id="a", devices=gpus[4:6]), ServiceInfo(id="b", devices=gpus[6:])]
    services = RunningServices(ServiceInfo(id="learner", devices=gpus[:4]), replicas, Device(kind="cpu", host="head"))
    plan = make_plan(load_job(ROOT / "examples" / "gpu-usual.yaml", paths), services)
    learner, rollout = plan.settings.learner, plan.settings.rollout
    assert plan.fits and (learner.ranks, learner.zero_stage, rollout.tensor_parallel_size) == (4, 3, 2)
    needs = as_json(plan)
    for role in needs["roles"]:
        [pod] = [pod for pod in PODS if pod["containers"][0]["name"] == role["role"]]
        shared_memory = sum(gigabytes(each["emptyDir"]["sizeLimit"]) for each in pod["volumes"] if "emptyDir" in each)
        assert 1.25 * role["host_gb"] + shared_memory <= gigabytes(
            pod["containers"][0]["resources"]["requests"]["memory"]
        )
    [claim] = [each for each in OBJECTS if each["kind"] == "PersistentVolumeClaim"]
    assert 2 * needs["disk_gb"] <= gigabytes(claim["spec"]["resources"]["requests"]["storage"])


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-large.yaml"])
def test_the_kuberay_cluster_has_room_for_a_cluster_file(name):
    [workers] = list(yaml.safe_load_all((DEPLOY / "ray" / "kuberay.yaml").read_text()))[1]["spec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    cluster = load_cluster(DEPLOY / "ray" / name)
    replicas = cluster.max_rollout or cluster.rollout
    gpus = cluster.learner_nodes * cluster.gpus_per_learner + replicas * cluster.gpus_per_replica
    assert gpus <= workers["maxReplicas"] * limits["nvidia.com/gpu"]
    cpus_per_gpu = int(limits["cpu"]) / limits["nvidia.com/gpu"]
    assert cluster.cpus_per_learner <= cluster.gpus_per_learner * cpus_per_gpu
    assert cluster.cpus_per_replica <= cluster.gpus_per_replica * cpus_per_gpu


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
def test_the_infiniband_component_reaches_the_pods_that_have_gpus(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    (file := folder / "kustomization.yaml").write_text(file.read_text().replace("# components:", "components:"))
    with_rdma = set()
    for each in yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", folder])):
        kubernetes_validate.validate(each, "1.33", strict=True)
        for container in each.get("spec", {}).get("template", {}).get("spec", {}).get("containers", []):
            if "rdma/rdma_shared_device_a" in container["resources"].get("limits", {}):
                assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
                with_rdma.add(container["name"])
    assert with_rdma == {"learner", "rollout"}


def test_the_image_has_infiniband_and_states_the_driver_that_the_docs_do():
    dockerfile = (DEPLOY / "docker" / "gpu.Dockerfile").read_text()
    [packages] = re.findall(r"apt-get install (.*)", dockerfile)
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages.split())
    stated = r"driver of version (\d+) or later"
    assert re.findall(stated, dockerfile) == re.findall(stated, (ROOT / "docs" / "install.md").read_text()) == ["580"]


def test_the_compose_file_is_valid():
    candidates = [each for each in (["docker", "compose"], ["docker-compose"]) if shutil.which(each[0])]
    working = [each for each in candidates if subprocess.run([*each, "version"], capture_output=True).returncode == 0]
    if not working:
        pytest.skip("needs Docker Compose")
    environment = {**os.environ, "OARLOCK_KEYS": "/keys", "OARLOCK_SHARED": "/data"}
    resolved = subprocess.check_output([*working[0], "config"], cwd=DEPLOY / "compose", env=environment)
    services = yaml.safe_load(resolved)["services"]
    with_gpus = {name: service for name, service in services.items() if service["image"] == "oarlock-gpu"}
    assert {name: service["environment"]["CUDA_VISIBLE_DEVICES"] for name, service in with_gpus.items()} == {
        "learner": "0,1,2,3",
        "rollout": "4,5",
        "rollout-2": "6,7",
    }
    for service in with_gpus.values():
        assert service["ulimits"]["memlock"] == -1 and "OARLOCK_CREDENTIALS" in service["environment"]
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] in (-1, "all")
    for service in services.values():
        for path in (Path(volume["source"]) for volume in service["volumes"]):
            assert path.exists() or path.parts[1] in ("keys", "data")
        assert "build" not in service or Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()


def probe(port, path):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # As the kubelet asks.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        return opener.open(f"https://127.0.0.1:{port}{path}").status
    except urllib.error.URLError as error:
        return getattr(error, "code", None)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["compose", "kubernetes"])
@pytest.mark.long
def test_the_services_command_lines_complete_a_job(job, source):
    lines = {role: COMPOSE[role]["command"] if source == "compose" else CONTAINERS[role]["args"] for role in ROLES}
    given = COMPOSE["learner"]["environment"] if source == "compose" else OBJECTS[0]["data"]
    port, http = free_port(), {role: free_port() for role in ROLES}
    job.command("credentials", "keys").finish()

    def here(text, role):
        """Each container has its own addresses and folders; these processes share this machine's."""
        for pattern, value in {
            r"orchestrator(?=:)|0\.0\.0\.0|\$\(POD_IP\)": "127.0.0.1",
            r"\$\(POD_NAME\)": f"{role}-pod",
            r"\b7400\b": str(port),
            r"\b7401\b": str(http[role]),
            r"(?<==)/(state|shared/cluster)": str(job.folder / "cluster"),
            r"^/credentials": str(job.folder / "keys" / "service"),
        }.items():
            text = re.sub(pattern, value, text)
        return text

    job.env |= {name: here(given[name], "learner") for name in ("OARLOCK_CLUSTER", "OARLOCK_CREDENTIALS")}
    live, ready = (CONTAINERS["rollout"][name]["httpGet"]["path"] for name in ("livenessProbe", "readinessProbe"))
    services = {}
    for role in reversed(ROLES):
        services[role] = command = job.command(*(here(word, role) for word in lines[role]))
        command.wait_for(lambda role=role: probe(http[role], live) == 200)
        assert role == "orchestrator" or probe(http[role], ready) == 503
    wait_until(lambda: all(probe(each, ready) == 200 for each in http.values()))
    assert [probe(http["orchestrator"], path) for path in ("/", "/targets", "/metrics")] == [401] * 3

    job.command("submit", "job.yaml", "--wait").finish()
    assert_sound(job, 3)
    for role in ROLES[1:]:
        services[role].process.send_signal(signal.SIGTERM)
        services[role].finish()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_slurm_script_passes_shellcheck():
    subprocess.run(["shellcheck", SBATCH], check=True)


def stand_ins(folder, **scripts):
    """A PATH on which each name is a shell script."""
    (tools := folder / "tools").mkdir()
    for name, text in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    return f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}"


def submit_to_slurm(folder, processes, nodes, variables):
    """Starts the script with an `srun` that only prints where it would run each service."""
    path = stand_ins(folder, scontrol=f"seq --format=n%g {nodes}", srun='echo "$@"', oarlock="sleep 600")
    given = {"PATH": path, "OARLOCK_CREDENTIALS": "keys", "SLURM_JOB_NODELIST": "n", "SLURM_GPUS_ON_NODE": "8"}
    return processes.start("bash", SBATCH, "job.yaml", env=given | variables)


ALL = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("nodes", "variables", "expected"),
    [
        (1, {}, {"n1 learner 0,1,2,3", "n1 rollout 4,5", "n1 rollout 6,7"}),
        (1, {"GPUS_PER_LEARNER": "7"}, {"n1 learner 0,1,2,3,4,5,6", "n1 rollout 7"}),
        (2, {"GPUS_PER_REPLICA": "3"}, {f"n1 learner {ALL}", "n2 rollout 0,1,2", "n2 rollout 3,4,5"}),
        (
            3,
            {"LEARNER_NODES": "2", "GPUS_PER_REPLICA": "8"},
            {f"n1 learner {ALL}", f"n2 learner {ALL}", f"n3 rollout {ALL}"},
        ),
    ],
)
def test_the_slurm_script_gives_each_gpu_to_one_service(tmp_path, processes, nodes, variables, expected):
    script = submit_to_slurm(tmp_path, processes, nodes, variables)

    def started():
        found = re.findall(r"--nodelist=(\w+) .* CUDA_VISIBLE_DEVICES=(\S*) oarlock service (\w+)", script.stdout)
        return {f"{node} {role} {gpus}" for node, gpus, role in found}

    script.wait_for(lambda: len(started()) > len(expected))
    assert started() == expected | {"n1 reward "}


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"GPUS_PER_LEARNER": "8"}, "no node has 1 GPU(s) left for a replica"),
        ({"GPUS_PER_LEARNER": "9"}, "a node has 8 GPU(s)"),
        ({"GPUS_PER_REPLICA": "0"}, "Give a whole number above 0"),
        ({"LEARNER_NODES": "2"}, "the job has 1 node(s)"),
    ],
)
def test_the_slurm_script_refuses_gpus_that_it_does_not_have(tmp_path, processes, variables, problem):
    script = submit_to_slurm(tmp_path, processes, 1, variables).finish(2)
    assert problem in script.stderr and not script.stdout


@pytest.mark.long
@pytest.mark.slow
def test_the_slurm_script_completes_a_job_with_a_learner_on_two_nodes(job, processes):
    """With stand-ins for srun and scontrol, in a namespace where listening on every address reaches nobody."""
    srun = 'while [ "$1" != env ]; do shift; done; exec "$@"'
    job.command("credentials", "keys").finish()
    environment = {
        **FAKE_ENGINES,
        "FAKE_JOURNAL": str(job.folder / "journal"),
        "PATH": stand_ins(job.folder, scontrol="printf '127.0.0.%s\\n' 1 2 3", srun=srun),
        "OARLOCK_CREDENTIALS": str(job.folder / "keys"),
        "SLURM_JOB_NODELIST": "node[1-3]",
        "LEARNER_NODES": "2",
    }
    named = ("unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh")
    with Network("host") as network:
        script = (*network.on("host"), *named, "bash", SBATCH, "job.yaml", "learner.ranks=3")
        processes.start(*script, env=environment, cwd=job.folder).finish()
    assert_sound(job, 3)
    assert len({entry["pid"] for entry in job.journal("train")}) == 3
