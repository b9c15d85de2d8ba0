"""A plain `pip install` into a new environment runs a job from another folder, with no further step."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_run(real_job, tiny_model, processes, tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
        requirement = f"{next((tmp_path / 'dist').glob('*.whl'))}[cpu]"
    else:
        requirement = f"oarlock[cpu] @ git+file://localhost{ROOT}"  # Python 3.11's pip wants a host.
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", requirement], check=True)

    job = real_job(tiny_model())
    # Not activated, and with nothing cached by another installation.
    env = {"PYTHONPATH": "", "PATH": os.defpath, "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    processes.start(tmp_path / "env/bin/oarlock", "run", "job.yaml", cwd=job.folder, env=env).finish()
    assert len(job.metrics()) == 3 and (job.output / "model" / "model.safetensors").is_file()
