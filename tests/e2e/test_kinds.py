"""The other kinds of training, through the real command, on real DeepSpeed and vLLM."""

import itertools
import json
import os
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer

from examples.sums import make_data
from oarlock.records.run_folder import RunFolder
from oarlock.tools.audit.run import audit
from tests.support import kinds
from tests.support.jobs import write_jsonl
from tests.support.processes import ROOT, SHARED
from tests.support.standing import up

pytestmark = pytest.mark.slow

GSM8K = SHARED / "data" / "gsm8k"


def write_job(job, name, **settings):
    (job.folder / f"{name}.yaml").write_text(yaml.safe_dump({"output_dir": name, **settings}))
    return f"{name}.yaml"


def weights(job, output):
    return load_file(job.folder / output / "model" / "model.safetensors")


@pytest.mark.long
def test_sft_then_a_reward_model_then_ppo_against_it_on_one_cluster(real_job, tiny_model):
    job = real_job(tiny_model())
    write_jsonl(job.folder / "pairs.jsonl", kinds.PAIRS)
    data, train = {"train": "pairs.jsonl", "max_length": 64}, {"steps": 6, "lr": 0.001}
    ppo = {
        "reward": {"use": "model:rm"},
        "rollout": {"group_size": 4, "max_new_tokens": 8},
        "critic": {"model": "rm", "ranks": 1, "warmup_steps": 1},
        "kl": {"target": 1e-6, "horizon": 160},
        "checkpoint": {"every": 2},
    }
    files = [
        write_job(job, "sft", kind="sft", model=str(tiny_model()), data=data | {"response_key": "chosen"}, train=train),
        write_job(job, "rm", kind="reward_model", model="sft", data=data | {"eval": "pairs.jsonl"}, train=train),
        write_job(job, "run", kind="ppo", model="sft", data=data, train=train, **ppo),
    ]
    client = up(job, companions=1)
    for file in files:
        job.command("submit", file).finish()
    assert client.wait("run").state == "done"
    job.command("down").finish()

    assert job.evaluations("rm")[-1]["accuracy"] == 1
    scorer, steps = kinds.load(job.folder / "rm" / "model", "SequenceClassification"), job.metrics()
    tokenizer = AutoTokenizer.from_pretrained(job.folder / "rm" / "model")
    for sample in job.samples(3):
        chat = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        assert sample["reward"] == pytest.approx(scorer(ids).logits.item(), abs=1e-4)
    assert [(line["updates"], line["critic_updates"]) for line in steps] == [(0, 1)] + [(1, 1)] * 5
    assert max(line["logprob_gap"] for line in steps[1:]) < 1e-3
    for before, after in itertools.pairwise(steps):
        assert after["kl_coef"] == pytest.approx(
            before["kl_coef"] * (1 + min(0.2, max(-0.2, before["kl"] / 1e-6 - 1)) / 10)
        )
    audit(RunFolder(job.output))


@pytest.mark.faults
def test_auxiliary_models_with_services_of_their_own_change_no_bit_even_when_one_dies(real_job, tiny_model):
    job = real_job(tiny_model())
    usual = ("kind=ppo", "train.steps=5", "train.lr=0.003", "critic.lr=0.003", "checkpoint.every=2", "kl.target=0.01")
    usual += (f"reference.model={tiny_model(initializer_range=0.11)}", "rollout.group_size=1", "train.batch_size=1")
    job.env["OMP_NUM_THREADS"] = "1"
    job.run(*usual, "output_dir=together")
    held = job.faults.at("logged", "hold", step=4)
    apart = job.start(*usual, "critic.ranks=1", "reference.ranks=1")
    companion = job.pid("learner-0.1")
    apart.wait_for(held.fired)
    os.kill(companion, signal.SIGKILL)
    held.release()
    assert "Replaying step 3" in apart.finish().stderr and "the critic on 1 rank(s) of its own" in apart.stderr
    assert [line["critic_loss"] for line in job.metrics()] == [line["critic_loss"] for line in job.metrics("together")]
    torch.testing.assert_close(weights(job, "run"), weights(job, "together"), atol=0, rtol=0)


@pytest.mark.faults
def test_dpo_with_its_reference_in_a_service_of_its_own(real_job, tiny_model):
    job, other = real_job(tiny_model()), tiny_model(initializer_range=0.11)
    data = {"train": str(write_jsonl(job.folder / "pairs.jsonl", kinds.PAIRS)), "eval_share": 0.25}
    write_job(job, "job", kind="dpo", model=str(tiny_model()), data=data, train={"steps": 2, "lr": 0.001})
    for name, ranks in (("together", 0), ("apart", 2)):
        job.run(f"reference.model={other}", f"reference.ranks={ranks}", f"output_dir={name}")
    for read in (job.metrics, job.evaluations):
        assert [line["loss"] for line in read("apart")] == pytest.approx(
            [line["loss"] for line in read("together")], 1e-3
        )
    again = json.loads(job.command("eval", "apart", "--json").finish().stdout)
    assert again["loss"] == pytest.approx(job.evaluations("apart")[-1]["loss"], 1e-3)


@pytest.mark.long
def test_two_word_rows_one_at_a_time_stay_finite_and_the_result_scores_lines(real_job, tiny_model):
    job = real_job(model := tiny_model("roberta"))
    (job.folder / "train.txt").write_text("twelve miles\nthe river\n\nA boat\n")
    settings = {"data": {"train": "train.txt", "eval": "train.txt"}, "mlm": {"line_by_line": True}, "output_dir": "run"}
    write_job(job, "job", kind="mlm", model=str(model), train={"steps": 100, "batch_size": 1, "lr": 0.003}, **settings)
    job.run()
    assert all(line["tokens"] > 0 and 0 <= line["loss"] < 20 and line["updates"] == 1 for line in job.metrics())
    assert all(each.isfinite().all() for each in weights(job, "run").values())
    assert job.evaluations()[-1]["perplexity"] < job.evaluations()[0]["perplexity"]
    audit(RunFolder(job.output))

    (job.folder / "lines.txt").write_text(f"a-1 twelve miles\na-2 miles twelve\na-3\na-4 今天\na-5 {'7 ' * 70}\n")
    rows = list(
        map(json.loads, job.command("likelihood", "run", "lines.txt", "--ids", "--json").finish().stdout.splitlines())
    )
    assert rows[0]["log_likelihood"] > rows[1]["log_likelihood"]
    assert [row["tokens"] for row in rows[2:]] == [0, 6, 139]


@pytest.mark.long
@pytest.mark.parametrize("name", ["reward_model", "dpo", "kto", "prm", "ppo", "mlm"])
def test_an_example_learns_and_resumes_exactly(real_job, tiny_model, name):
    job, path, own = real_job(tiny_model()), ROOT / "examples" / "sums" / f"{name}.yaml", ()
    make_data.main(job.folder / "runs" / "sums")
    if name == "mlm":
        if not GSM8K.is_dir():
            pytest.skip("needs GSM8K")
        path, own = ROOT / "examples" / "mlm-gsm8k.yaml", (f"data.train={GSM8K / 'train.jsonl'}", "data.config=null")
    steps = yaml.safe_load(path.read_text())["train"]["steps"]
    job.command("run", path, *own, "output_dir=run", f"checkpoint.every={steps - 2}").finish()
    figure = {"ppo": "reward", "mlm": "perplexity"}.get(name, "accuracy")
    first, last = job.evaluations()
    print(name, *(f"{key}: {first[key]:.3f} to {last[key]:.3f};" for key in ("loss", figure) if key in first))
    assert last[figure] < 0.9 * first[figure] if name == "mlm" else last[figure] > max(0.65, first[figure] + 0.1)

    job.command("fork", "run", "resumed", "--step", steps - 2).finish()
    job.command("run", "resumed/job.yaml").finish()
    torch.testing.assert_close(weights(job, "resumed"), weights(job, "run"), atol=0, rtol=0)
