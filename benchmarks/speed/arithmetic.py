"""The arithmetic that a step cannot do without."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet
from transformers import AutoTokenizer

from benchmarks.speed.workloads import Workload
from oarlock.hub.models import resolve_model
from oarlock.records.run_folder import RunFolder

Sample = tuple[Sequence[int], int]  # A prompt, and the length of its completion.


def needed_flop(work: Workload, run: Path, step: int) -> float:
    """A backward pass costs two forward ones, and sampling one more."""
    model = resolve_model(work.model).path
    config = json.loads((model / "config.json").read_text())
    if work.kind == "grpo":
        rows = pyarrow.parquet.read_table(RunFolder(run).samples(step)).to_pylist()
        return 4 * forward_flop(config, [(row["prompt_ids"], len(row["completion_ids"])) for row in rows])
    tokenizer, samples = AutoTokenizer.from_pretrained(model), []
    for row in work.rows[(step - 1) * work.batch_size :][: work.batch_size]:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        samples.append((prompt, len(tokenizer.encode(row["completion"][0]["content"], add_special_tokens=False)) + 1))
    return 3 * forward_flop(config, samples)


def forward_flop(config: dict[str, int], samples: Sequence[Sample]) -> float:
    """For a dense Llama-like model. A prefix that prompts share counts once, and the head only at trained tokens."""
    width, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    size = config.get("head_dim") or width // heads
    weights = width * (2 * size * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"])
    prefixes = {tuple(prompt[:end]) for prompt, _ in samples for end in range(1, len(prompt) + 1)}
    contexts = [len(prefix) for prefix in prefixes]
    contexts += [len(prompt) + index for prompt, length in samples for index in range(1, length)]
    head = width * config["vocab_size"] * sum(length for _, length in samples)
    return 2 * (layers * (weights * len(contexts) + 2 * heads * size * sum(contexts)) + head)
