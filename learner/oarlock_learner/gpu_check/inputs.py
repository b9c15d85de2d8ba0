"""Random models, batches and job settings for the checks."""

import copy
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oarlock_common.config.settings import JobSettings
from oarlock_learner.batching.micro_batch import sequence
from oarlock_learner.gpu_check.catalogue import Bench
from oarlock_learner.gpu_check.shapes import SHAPES
from oarlock_protos.v1.learner_pb2 import Example

PROBE_IDS = list(range(5, 37))
FEW_LAYERS = 2  # Enough to check, and few enough for an fp32 copy to fit beside the learner.
_TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": FEW_LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


def model_config(bench: Bench, shape: str, layers: int | None = None) -> Any:
    """Returns the named model's config, cut to `layers` layers if given."""
    changes = _TINY if bench.small else {"num_hidden_layers": layers} if layers else {}
    return AutoConfig.for_model(**copy.deepcopy(SHAPES[shape]) | changes)


def model_folder(bench: Bench, shape: str, layers: int | None = None) -> Path:
    """Returns the folder of a random model in bf16, which is written when it is first asked for."""
    config = model_config(bench, shape, layers)
    folder = bench.scratch / f"{shape}-{config.num_hidden_layers}"
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device(bench.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(bench.scratch / "unfinished")
        (bench.scratch / "unfinished").rename(folder)
    return folder


def rl_batch(bench: Bench, shape: str, prompts: int, samples: int, longest: int, seed: int) -> list[Example]:
    """Returns random groups whose prompts share a prefix, with completions of `longest` / 4 to `longest` tokens."""
    generator = random.Random(seed)
    vocabulary = range(model_config(bench, shape).vocab_size)
    shrink = 20 if bench.small else 1
    system_prompt = generator.choices(vocabulary, k=60 // shrink)
    examples = []
    for group in range(prompts):
        prompt = system_prompt + generator.choices(vocabulary, k=generator.randint(80, 200) // shrink)
        for _ in range(samples):
            length = generator.randint(longest // 4, longest) // shrink
            example = sequence(prompt, generator.choices(vocabulary, k=length))
            example.group = group
            example.advantage = generator.choice((-1, 1)) * generator.uniform(0.5, 1.5)
            examples.append(example)
    return examples


def job_settings(folder: Path, **sections: dict[str, Any]) -> JobSettings:
    """Returns GRPO's settings in bf16 with no importance weights, as no sampler made these batches."""
    tree: dict[str, Any] = {
        "data": {"train": "unused", "max_length": 4096},
        "reward": {"use": "gsm8k"},
        "loss": {"importance": "none"},
        "learner": {"dtype": "bf16"},
        "rollout": {"max_staleness": 0},
    }
    for name, section in sections.items():
        tree[name] = tree.get(name, {}) | section
    return JobSettings.model_validate({"kind": "grpo", "model": str(folder), "output_dir": "unused", **tree})
