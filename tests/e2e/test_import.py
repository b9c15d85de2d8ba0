"""The peers' commands, run to an exported model on real engines."""

import ast
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModel

from oarlock_common.process.environment import child_environment
from tests.support import kinds
from tests.support.jobs import write_jsonl
from tests.support.processes import SHARED
from tests.support.tutorials import KEY, OPENRLHF, OPENRLHF_PPO, TRL, VERL, filled

pytestmark = pytest.mark.slow

TUTORIALS = SHARED / "reference" / "tutorial-commands.md"
SUMS = [{"question": f"What is {i} + 2?", "answer": f"So #### {i + 2}", "response": str(i + 2)} for i in range(8)]
SMALLER = {
    "train_batch_size=256": "train_batch_size=4",
    "mini_batch_size=128": "mini_batch_size=2",
    "epochs=10": "epochs=1",
}
SMALLER |= {"response_length=512": "response_length=8", "prompt_length=512": "prompt_length=128", "size 256": "size 4"}
REWARDS = """
def is_right(prompts, completions, answer, **kwargs):
    return [2.0 * (said[0]["content"] == truth) for said, truth in zip(completions, answer)]

def is_short(completions, **kwargs):
    return [-len(said[0]["content"]) / 100 for said in completions]
"""


def run(job, command, **names):
    """Returns the command, once its model has been loaded with plain transformers."""
    words = filled(command, OUT="run", **names)
    done = job.command("import", "--run", "--", *words, env={"WANDB_MODE": "offline"}).finish()
    AutoModel.from_pretrained(job.output / "model")
    assert all(line["updates"] > 0 for line in job.metrics()) and job.metrics()
    return done


@pytest.mark.long
@pytest.mark.parametrize("number", range(5))
def test_a_tutorials_command(real_job, tiny_model, number):
    if not TUTORIALS.exists():
        pytest.skip("needs the tutorials' commands")
    command = "".join(re.findall(r"```\n(.*?)```", TUTORIALS.read_text(), re.DOTALL)).splitlines()[number]
    job, model = real_job(tiny_model()), tiny_model("roberta" if "run_mlm" in command else "qwen3")
    (data := job.folder / "data" / ("wikitext-2-raw-v1" if number == 3 else "")).mkdir(parents=True)
    if number == 0:
        (data / "firefly").mkdir()
        write_jsonl(
            data / "firefly" / "a.json", [{"instruction": f"写{i}", "input": "", "output": "好"} for i in range(8)]
        )
    elif number == 1:
        write_jsonl(data / "train.jsonl", SUMS)
    elif number == 2:
        chats = [[{"role": "user", "content": row["question"]}] for row in SUMS]
        rows = [
            {"data_source": "openai/gsm8k", "prompt": chat, "reward_model": {"ground_truth": "4"}} for chat in chats
        ]
        for name in ("train", "test"):
            pq.write_table(pa.Table.from_pylist(rows), data / f"{name}.parquet")
    else:
        for name in ("train", "validation" if number == 3 else "dev"):
            (data / f"{name}.txt").write_text("".join(f"{row['text']}\n\n" for row in kinds.TEXTS * 3))
    for old, new in (SMALLER | {"QingyiSi/Alpaca-CoT": "DATA", "roberta-base": "MODEL", "wikitext ": "DATA "}).items():
        command = command.replace(old, new)

    done = run(job, command, MODEL=model, DATA="data")
    written = b"".join(path.read_bytes() for path in job.output.rglob("*") if path.is_file())
    assert KEY.encode() not in written + (done.stdout + done.stderr).encode()
    assert "refused" not in done.stderr and bool(job.evaluations()) == (number > 1)


@pytest.mark.long
def test_a_file_of_trl_rewards_trains_with_lora(real_job, tiny_model):
    job = real_job(tiny_model())
    (job.folder / "my_rewards.py").write_text(REWARDS)
    write_jsonl(
        job.folder / "rows.jsonl",
        [{"prompt": [{"role": "user", "content": r["question"]}], "answer": "4"} for r in SUMS],
    )
    flags = "--reward_funcs my_rewards.is_right my_rewards.is_short --use_peft --learning_rate 5e-4 --max_steps 3"
    run(
        job,
        f"{TRL} {flags} --max_completion_length 8 --num_generations 4",
        KIND="grpo",
        MODEL=tiny_model(),
        DATA="rows.jsonl",
    )
    assert all(
        line["grad_norm"] > 0 and line["reward"] == pytest.approx(line["reward/is_short"]) for line in job.metrics()
    )
    assert (job.output / "model" / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    "command, rows",
    [
        (OPENRLHF.replace("KIND", "rm") + " --prompt_key prompt --apply_chat_template", kinds.PAIRS),
        (
            OPENRLHF.replace("KIND", "prm") + " --label_key value --placeholder_token ки --reward_tokens + -",
            kinds.MARKED,
        ),
        (f"{OPENRLHF_PPO} --input_key question --remote_rm_url reward.py --max_len 48 --lora_rank 4", SUMS),
        (f"{VERL} data.max_response_length=8 trainer.total_epochs=2 trainer.default_local_dir=OUT", SUMS),
    ],
    ids=["train_rm", "train_prm", "train_ppo_ray", "veRL's PPO on raw GSM8K"],
)
def test_another_of_the_peers_programs(real_job, tiny_model, command, rows):
    job = real_job(tiny_model())
    run(job, command, MODEL=tiny_model(), DATA=write_jsonl(job.folder / "rows.jsonl", rows))


@pytest.mark.parametrize("layout", ["completions", pytest.param("chats", marks=pytest.mark.long)])
def test_an_imported_sft_command_has_trls_own_loss_curve(real_job, tiny_model, processes, layout):
    job, pairs = (
        real_job(tiny_model()),
        [(f"What is {i} + {i * i}?", f" It is {'twelve ' * (i % 4)}{i}.") for i in range(10)],
    )
    rows = [{"prompt": asked, "completion": said} for asked, said in pairs]
    if layout == "chats":
        rows = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    (job.folder / "data").mkdir()
    write_jsonl(job.folder / "data" / "train.jsonl", rows)
    command = (
        f"{TRL} --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 2e-3 --warmup_steps 2"
    )
    command += " --train_sampling_strategy sequential --logging_steps 1 --bf16 false --use_cpu --save_strategy no"
    names = {"KIND": "sft", "MODEL": tiny_model(), "DATA": "data"}
    run(job, command, **names)

    words = filled(command, OUT="theirs", **names)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(job.folder / "hub")}
    theirs = processes.start(
        sys.executable, "-m", "trl.scripts.sft", *words[2:], cwd=job.folder, env=child_environment() | offline
    )
    losses = [float(ast.literal_eval(line)["loss"]) for line in re.findall(r"\{'loss'.*\}", theirs.finish().stdout)]
    print(losses, [line["loss"] for line in job.metrics()])
    assert len(losses) == 9 and [line["loss"] for line in job.metrics()] == pytest.approx(losses, rel=6e-4)


@pytest.mark.long
def test_where_the_peer_would_start_afresh_the_earlier_run_is_kept(job, tiny_model):
    words = filled(
        f"{OPENRLHF} --input_key prompt --train_batch_size 4 --eval_dataset DATA",
        KIND="sft",
        MODEL=tiny_model(),
        DATA="train.jsonl",
        OUT="run",
    )
    printed = job.command("import", "--", *words).finish()
    assert printed.stdout.startswith("kind: sft\n") and "--train_batch_size: train.batch_size=4" in printed.stderr
    job.command("import", "--run", "--", *words).finish()
    assert [each["step"] for each in job.evaluations()] == [0, 3, 6]
    assert "The run is complete" in job.command("import", "--run", "--", *words, "--load_checkpoint").finish().stderr
    job.command("import", "--run", "--", *words, "--max_epochs", "1").finish()
    assert (job.step(), job.step("run/earlier-1")) == (3, 6)
    assert job.command("import", "--", *words, "--new").finish(2).stdout == ""
