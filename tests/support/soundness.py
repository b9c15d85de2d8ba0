"""What must be true of a run after any fault."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import yaml
from safetensors.torch import load_file

from oarlock.orchestrator.workers.learner import step_chunks
from oarlock.records.run_folder import RunFolder
from oarlock.state.batch_log import FOR_THE_LEARNER
from oarlock.tools.audit.run import audit
from oarlock_common.config.settings import JobSettings
from oarlock_protos.v1 import learner_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2_grpc import LearnerStub
from tests.support.fakes import trained
from tests.support.jobs import read_jsonl
from tests.support.services import start_service


def assert_sound(job, steps, output="run", same_weights=True):
    """For fake engines. Returns the audit's counts."""
    checked = assert_records_sound(job, steps, output)
    weights = bytes(32)
    for line in job.metrics(output):
        samples = sorted(job.samples(line["step"], output), key=lambda sample: sample["group"])
        tokens = [[s["prompt_ids"], s["completion_ids"], len(s["sampler_logprobs"]), s["advantage"]] for s in samples]
        weights = trained(weights, line["lr"], tokens)
    assert ((job.folder / output / "model" / "weights").read_bytes() == weights) == same_weights
    return checked


def assert_records_sound(job, steps, output="run"):
    assert all(fault.fired() for fault in job.faults.all)
    assert [line["step"] for line in job.metrics(output)] == list(range(1, steps + 1))
    assert list((job.folder / output).rglob(".*")) == []  # Nothing half written.
    return audit(RunFolder(job.folder / output))


def unbroken_weights(processes, run: Path):
    """The weights of a real learner that is fed the run's batches from the start, and never stops."""
    settings = JobSettings.model_validate(yaml.safe_load((run / "job.yaml").read_text()))
    saved = json.loads(max(run.glob("checkpoints/step-*/checkpoint.json")).read_text())
    learner = LearnerStub(start_service(processes, "learner", run.parent, real=True))
    job = Job(id="j", settings_json=settings.model_dump_json(), model_dir=saved["model_dir"])
    learner.Load(pb.LoadLearnerRequest(job=job, probe_token_ids=saved["probe_token_ids"]))
    for line in read_jsonl(run / "metrics.jsonl"):
        rows = pq.read_table(RunFolder(run).samples(line["step"]), columns=FOR_THE_LEARNER).sort_by("group").to_pylist()
        used = settings.replace("learner", micro_batch_tokens=line["micro_batch_tokens"]).model_dump_json()
        header = pb.StepHeader(
            job_id="j", step=line["step"], lr=line["lr"], settings_json=used, example_count=len(rows)
        )
        learner.Step(step_chunks(header, [pb.Example(**row) for row in rows]))
    learner.Export(pb.WriteRequest(job_id="j", step=line["step"], folder=str(run.parent / "unbroken-model")))
    return load_file(run.parent / "unbroken-model" / "model.safetensors")


def has_unbroken_weights(processes, run):
    expected, found = unbroken_weights(processes, run), load_file(run / "model" / "model.safetensors")
    return expected.keys() == found.keys() and all(expected[name].equal(found[name]) for name in expected)
