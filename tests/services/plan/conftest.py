import pytest

from oarlock.jobs.job_file import load_job
from tests.support.configs import config_folder
from tests.support.processes import ROOT

MODELS = {"small": "Qwen3-0.6B", "usual": "Qwen2.5-7B-Instruct", "large": "Llama-3.3-70B-Instruct"}


@pytest.fixture
def example(tmp_path):
    """Returns a function that loads one of the three example jobs, on a folder with only its model's config."""

    def load(size, *overrides, model=None):
        folder = config_folder(tmp_path, model or MODELS[size])
        paths = (f"model={folder}", f"output_dir={tmp_path / 'run'}")
        return load_job(ROOT / "examples" / f"gpu-{size}.yaml", [*paths, *overrides])

    return load
