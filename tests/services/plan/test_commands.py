"""`plan` and `run` as users call them, on GPUs that a stand-in for nvidia-smi lists."""

import json
import os
import subprocess
import sys

import pytest

from oarlock.jobs.job_file import read_tree
from tests.support.configs import config_folder
from tests.support.processes import ROOT
from tests.support.standing import up

# As on a head node with no torch.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from oarlock.cli import main; main()"


def oarlock(folder, *arguments, **environment):
    command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def with_gpus(folder, count, mebibytes=81559):
    """The environment of a machine with so many GPUs and a CUDA build of torch."""
    numbers = " ".join(map(str, range(count)))
    tool = folder / "nvidia-smi"
    tool.write_text(
        f'#!/bin/sh\nfor n in {numbers}; do case "$1" in *memory*) echo "GPU-$n, {mebibytes} MiB";; '
        '*) echo "$n, GPU-$n, 9.0";; esac; done\n'
    )
    tool.chmod(0o755)
    metadata = folder / "site" / "torch-2.13.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    paths = os.pathsep.join([str(metadata.parent), str(ROOT), os.environ.get("PYTHONPATH", "")])
    return {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHONPATH": paths,
        "CUDA_VISIBLE_DEVICES": numbers.replace(" ", ","),
    }


def test_plan_prints_json_from_a_config_alone(tmp_path):
    model = config_folder(tmp_path, "Qwen2.5-7B-Instruct")
    options = ("--gpus", 8, "--gpu-memory", 80, "--json")
    result = oarlock(tmp_path, "plan", ROOT / "examples" / "gpu-usual.yaml", f"model={model}", *options)
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["fits"], plan["advice"], plan["settings"]["learner.zero_stage"]) == (0, True, [], 3)
    assert [(each["role"], each["devices"]) for each in plan["roles"]] == [
        ("learner", 4),
        ("rollout", 4),
        ("reward", 0),
        ("orchestrator", 0),
    ]
    assert all(each["device_gb"] < 80 and each["host_gb"] > 0 for each in plan["roles"])
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("command", [["plan", "--json"], ["run"]], ids=["plan", "run"])
def test_70b_on_one_gpu_is_refused_before_anything_starts(tmp_path, command):
    model = config_folder(tmp_path, "Llama-3.3-70B-Instruct")
    job = ROOT / "examples" / "gpu-large.yaml"
    result = oarlock(tmp_path, *command, job, f"model={model}", **with_gpus(tmp_path, 1))
    assert result.returncode == 2 and "error: The job does not fit 1 GPU(s) of 85.5 GB" in result.stderr
    assert (
        "Use 8 GPU(s) of 85.5 GB, with" in result.stderr.partition("What would fit")[2]
        and not (tmp_path / "runs").exists()
    )
    assert command == ["run"] or json.loads(result.stdout)["fits"] is False


def resolved(job):
    settings = read_tree(job.output / "job.yaml")
    return settings["learner"], settings["rollout"]


@pytest.mark.slow
def test_run_divides_the_gpus_before_it_starts_the_services(job):
    command = job.run("train.steps=1", env=with_gpus(job.folder, 4))
    learner, rollout = resolved(job)
    assert "The plan for 4 GPU(s) of 85.5 GB" in command.stderr and job.step() == 1
    assert (learner["ranks"], learner["dtype"], learner["micro_batch_tokens"]) == (2, "bf16", 16384)
    assert (rollout["replicas"], rollout["memory_share"], rollout["max_staleness"]) == (2, 0.85, 1)
    assert sorted(path.stem for path in job.output.glob("logs/rollout-*")) == ["rollout-0", "rollout-1"]


@pytest.mark.slow
def test_a_standing_cluster_plans_from_what_its_services_report(job):
    job.env |= with_gpus(job.folder, 3, mebibytes=24576)
    up(job, gpus_per_learner=2)
    job.command("submit", "job.yaml", "train.steps=1", "--wait").finish()
    assert resolved(job)[0]["ranks"] == 2
    larger = ("model_overrides={num_hidden_layers: 200000}", "output_dir=larger")
    refused = job.command("submit", "job.yaml", *larger, "--wait").finish(2)
    assert "does not fit 3 GPU(s) of 25.8 GB" in refused.stderr
    job.command("down").finish()
