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

from oarlock.launch.cluster_file import load_cluster
from tests.support.network import Network
from tests.support.processes import FAKE_ENGINES, ROOT, free_port, wait_until
from tests.support.soundness import assert_sound

DEPLOY = ROOT / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose" / "compose.yaml").read_text())["services"]
LISTED = yaml.safe_load((DEPLOY / "kubernetes" / "kustomization.yaml").read_text())["resources"]
OBJECTS = [each for name in LISTED for each in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())]
PODS = [each["spec"]["template"]["spec"] for each in OBJECTS if "template" in each.get("spec", {})]
ROLES = ("orchestrator", "learner", "rollout", "reward")
SBATCH = DEPLOY / "slurm" / "oarlock.sbatch"


def test_kubernetes_objects_fit_the_schema_and_name_only_what_exists():
    assert {*LISTED, "kustomization.yaml"} == set(os.listdir(DEPLOY / "kubernetes"))
    bootstrap, ray = yaml.safe_load_all((DEPLOY / "ray" / "kuberay.yaml").read_text())
    groups = [ray["spec"]["headGroupSpec"], *ray["spec"]["workerGroupSpecs"]]
    ray_pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **each["template"]} for each in groups]
    for each in (*OBJECTS, bootstrap, *ray_pods):
        kubernetes_validate.validate(each, "1.33", strict=True)
    for pod in (*PODS, *(each["spec"] for each in ray_pods)):
        mounted = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted - {"state"} == {volume["name"] for volume in pod["volumes"]}
    assert load_cluster(DEPLOY / "ray" / "cluster.yaml").learner_nodes == 2


def test_the_compose_file_is_valid():
    candidates = [each for each in (["docker", "compose"], ["docker-compose"]) if shutil.which(each[0])]
    working = [each for each in candidates if subprocess.run([*each, "version"], capture_output=True).returncode == 0]
    if not working:
        pytest.skip("needs Docker Compose")
    environment = {**os.environ, "OARLOCK_KEYS": "/keys", "OARLOCK_SHARED": "/data"}
    resolved = subprocess.check_output([*working[0], "config"], cwd=DEPLOY / "compose", env=environment)
    for service in yaml.safe_load(resolved)["services"].values():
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
def test_the_services_command_lines_complete_a_job(job, source):
    containers = {pod["containers"][0]["name"]: pod["containers"][0] for pod in PODS}
    lines = {role: COMPOSE[role]["command"] if source == "compose" else containers[role]["args"] for role in ROLES}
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
    live, ready = (containers["rollout"][name]["httpGet"]["path"] for name in ("livenessProbe", "readinessProbe"))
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


@pytest.mark.long
@pytest.mark.slow
def test_the_slurm_script_completes_a_job_with_a_learner_on_two_nodes(job, processes):
    """With stand-ins for srun and scontrol, in a namespace where listening on every address reaches nobody."""
    tools = job.folder / "tools"
    tools.mkdir()
    for name, text in {"scontrol": "printf '127.0.0.%s\\n' 1 2 3", "srun": 'shift 4; exec "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    job.command("credentials", "keys").finish()
    environment = {
        **FAKE_ENGINES,
        "FAKE_JOURNAL": str(job.folder / "journal"),
        "PATH": f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}",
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
