"""Checks weight sync with a short GRPO job on real vLLM, whose updates are large enough to expose a stale replica."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from oarlock_common.process.environment import python_module
from oarlock_learner.gpu_check.catalogue import SMALL_MODEL, Bench, CheckSkipped, require
from oarlock_learner.gpu_check.inputs import FEW_LAYERS, model_config, model_folder
from oarlock_learner.gpu_check.runner import rank_environment

_STEPS = 3
_MOST_GAP = 0.05
# A reward that differs for every completion, so that no group has zero variance.
_REWARD = "import zlib\n\n\ndef score(completion):\n    return zlib.crc32(completion.encode()) % 1000 / 1000\n"


def _write_tokenizer(folder: Path, size: int) -> None:
    """Writes a word-level tokenizer whose words are the numbers below `size`."""
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, eos_token="0").save_pretrained(folder)


def _oarlock(bench: Bench, *arguments: str) -> None:
    """Runs a command as a user would. Its output goes to the log."""
    environment = {name: value for name, value in os.environ.items() if name not in rank_environment(bench)}
    command = python_module("oarlock", *arguments)
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
    print(done.stderr)
    require(done.returncode == 0, f"oarlock {arguments[0]} failed: {done.stderr.strip()[-400:] or 'see the log'}")


def weight_sync(bench: Bench) -> str:
    if not importlib.util.find_spec("vllm"):
        raise CheckSkipped("vLLM is not installed")
    model = model_folder(bench, SMALL_MODEL, FEW_LAYERS)
    _write_tokenizer(model, model_config(bench, SMALL_MODEL).vocab_size)
    rows = [{"prompt": " ".join(map(str, range(11 + row, 30 + 2 * row)))} for row in range(4 * _STEPS)]
    (bench.scratch / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (bench.scratch / "reward.py").write_text(_REWARD)
    run = bench.scratch / "run"
    job = {
        "kind": "grpo",
        "model": str(model),
        "output_dir": str(run),
        "data": {"train": str(bench.scratch / "train.jsonl"), "max_length": 256},
        "reward": {"use": f"{bench.scratch}/reward.py:score", "workers": 1},
        "rollout": {"replicas": 1, "group_size": 4, "max_new_tokens": 8 if bench.small else 64, "max_staleness": 0},
        "learner": {"ranks": 1, "dtype": "bf16"},
        "train": {"steps": _STEPS, "batch_size": 4, "lr": 1e-2 if bench.small else 1e-3, "schedule": "constant"},
        "kl": {"coef": 0.001, "estimator": "abs"},
    }
    (bench.scratch / "job.yaml").write_text(json.dumps(job))
    _oarlock(bench, "run", str(bench.scratch / "job.yaml"))
    _oarlock(bench, "audit", str(run))
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    gap = max(line["logprob_gap"] for line in lines)
    moved = lines[-1]["kl"]  # The mean absolute change in log-probability: the gap that a stale replica would show.
    return require(
        len(lines) == _STEPS and gap < _MOST_GAP < moved,
        f"largest logprob_gap in {len(lines)} steps {gap:.4f} (limit {_MOST_GAP}), while the learner's "
        f"log-probabilities moved by {moved:.3f}; the audit is clean",
    )
