"""What a reward sees, and what an evaluation makes of its scores, in whole jobs on fake engines."""

import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from tests.support.jobs import write_jsonl
from tests.support.models import EOS

pytestmark = pytest.mark.slow

WITH_TORCH = """
import torch
def advantage(rewards): return torch.tensor(rewards) * 2
def loss(logprobs, advantages): return -advantages * logprobs
"""


@pytest.fixture
def ids(tiny_model):
    return lambda text: [*AutoTokenizer.from_pretrained(tiny_model()).encode(text, add_special_tokens=False), EOS]


def test_accuracy_ignores_a_length_penalty_and_the_completions_are_kept(job, ids):
    (job.folder / "mine.py").write_text(WITH_TORCH)
    write_jsonl(job.folder / "test.jsonl", [{"prompt": "a", "answer": answer} for answer in ("4", "5", "")])
    reward = "reward.use=[gsm8k, {use: length, options: {max_tokens: 4, buffer: 4}}]"
    custom = ("loss.advantage=mine.py:advantage", "loss.policy=mine.py:loss")
    said = job.run(reward, "data.eval=test.jsonl", "train.steps=1", *custom, script={"answer": ids("<|end|>4")}).stderr
    assert "test.jsonl, line 3: the row's answer is empty" in said
    assert said.count("Completions contain special tokens (<|end|>)") == 1
    first = job.evaluations()[0]
    assert (first["reward"], first["correctness"], first["accuracy"]) == (-0.25, 0.5, 1 / 3)
    kept = pq.read_table(job.output / "eval" / "step-000001.parquet").to_pylist()
    assert [(row["completion"], row["reward"]) for row in kept] == [("4", 0.25), ("4", -0.75), ("4", None)]
    assert all(row["advantage"] == 2 * row["reward"] for row in job.samples(1))


def test_special_tokens_are_kept_on_request_and_reasoning_that_the_prompt_opens_is_no_answer(job, ids):
    settings = ("reward.use=gsm8k", "rollout.keep_special_tokens=true", "train.steps=1", "train.batch_size=10")
    said = job.run(*settings, "data.template={}<think>", script={"answer": ids("<|end|>4")}).stderr
    assert {(row["completion"], row["reward"]) for row in job.samples(1)} == {("<|end|>4", 0)}
    assert "special tokens" not in said


def test_a_rewards_mistakes_are_found_before_any_model_loads(job):
    metric = ("data.eval=test.jsonl", "eval.metric=acc")
    for mistake, problem in [
        (["reward.use=gsm8"], "'gsm8' is not built in"),
        (["reward.use=reward.py:scor"], "no function 'scor'. It has: score"),
        (metric, "eval.metric is `acc`, but the reward gave no such metric"),
    ]:
        assert problem in job.command("preview", "job.yaml", *mistake).finish(2).stderr
    assert problem in job.run(*metric, status=2).stderr and not job.journal("load")
