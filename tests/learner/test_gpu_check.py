"""`make check-gpu`, run small on a CPU."""

import os
import subprocess
import sys

import pytest

from oarlock_common.process import devices
from oarlock_common.process.environment import mismatched_packages
from oarlock_learner.gpu_check import __main__ as command
from oarlock_learner.gpu_check import runner
from oarlock_learner.gpu_check.catalogue import CHECKS, Bench, Check
from tests.support.processes import ROOT

ON_GPU_ONLY = {"Compiled kernels are in use", "No wait inside a pass"}
ROLLOUT = CHECKS[-1].name


def samples(*functions):
    return [Check("sample_checks", function, function, package="tests.support") for function in functions]


def rows(report):
    cells = [line.strip("| ").split(" | ") for line in report.read_text().splitlines() if line.startswith("| ")]
    return {name: (status, figures) for name, status, figures, _ in cells[1:]}


def check_small(folder, *options, hidden=(), first=""):
    """`first` is code that each of its processes runs as it starts."""
    names = [*hidden, *mismatched_packages()]
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({names}))\n{first}")
    path = [folder, *(ROOT / name for name in ("learner", "protos", "reward", "rollout", "services"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": ""}
    arguments = [sys.executable, "-m", "oarlock_learner.gpu_check", "--small", "--report", "report.md", *options]
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    return done, rows(folder / "report.md")


@pytest.mark.slow
@pytest.mark.long
def test_the_learners_checks_pass_on_a_machine_without_vllm_or_grpc(tmp_path):
    done, found = check_small(tmp_path, hidden=("vllm", "grpc", "cryptography", "bitsandbytes"))
    assert done.returncode == 0, done.stderr
    skipped = ON_GPU_ONLY | {ROLLOUT}
    assert {name: status for name, (status, _) in found.items()} == {
        check.name: "skipped" if check.name in skipped else "passed" for check in CHECKS
    }


@pytest.mark.long
def test_the_rollout_half_passes_on_real_vllm(tmp_path):
    done, found = check_small(tmp_path, "--only", "rollout")
    assert (done.returncode, found[ROLLOUT][0]) == (0, "passed"), done.stderr


@pytest.mark.long
def test_a_gradient_that_is_a_tenth_too_small_in_one_kernel_fails_every_check_of_updates(tmp_path):
    fault = """
if "--multiprocessing-fork" in sys.argv:
    from oarlock_learner.model.fused import layers
    backward = layers._SwiGlu.backward
    layers._SwiGlu.backward = staticmethod(lambda ctx, gradient: backward(ctx, 0.9 * gradient))
"""
    done, found = check_small(tmp_path, "--only", "engine", first=fault)
    updates = [row for name, row in found.items() if name.startswith("Two updates")]
    assert done.returncode == 1 and updates
    assert all(status == "FAILED" and "worst tensor" in figures for status, figures in updates)


def test_it_goes_on_after_any_failure_and_then_exits_with_1(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "CHECKS", samples("is_out_of_range", "is_skipped", "raises", "crashes", "passes"))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--small", "--report", str(tmp_path / "report.md")])
    assert command.main() == 1
    found = rows(tmp_path / "report.md")
    assert found.pop("passes")[0] == "passed"
    assert found == {
        "is_out_of_range": ("FAILED", r"an error of 50% \| 60%"),
        "is_skipped": ("skipped", "nothing to run on"),
        "raises": ("FAILED", "RuntimeError: an illegal memory access"),
        "crashes": ("FAILED", "its process died. See the log"),
    }
    assert "Traceback" in (tmp_path / "report.md.log").read_text()


def test_what_is_unfinished_at_the_deadline_fails(tmp_path):
    hung, unreached = runner.run_checks(samples("hangs", "passes"), Bench("cpu", True, tmp_path), tmp_path / "log", 0.5)
    assert hung.status == unreached.status == "FAILED"
    assert "not finished" in hung.detail and "not run" in unreached.detail


def test_without_a_gpu_it_says_how_to_run_small(monkeypatch, capsys):
    monkeypatch.setattr(devices, "torch_is_cpu_only", lambda: True)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert "add --small" in capsys.readouterr().err
