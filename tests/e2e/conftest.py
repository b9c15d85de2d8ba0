import pytest

from tests.support.jobs import Job


@pytest.fixture
def real_job(tmp_path, processes):
    """Returns a function that makes a job for a model, to run on real vLLM and DeepSpeed."""
    return lambda model: Job(tmp_path, model, processes, fake=False)
