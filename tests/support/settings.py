from oarlock_common.config.settings import JobSettings


def make_settings(**sections):
    """Settings as the orchestrator would resolve them on a CPU."""
    tree = {
        "data": {"train": "/train.jsonl", "max_length": 128},
        "reward": {"use": "gsm8k"},
        "learner": {"dtype": "fp32"},
        "rollout": {"dtype": "fp32", "max_staleness": 0},
    }
    for name, value in sections.items():
        tree[name] = tree.get(name, {}) | value if isinstance(value, dict) else value
    return JobSettings.model_validate({"kind": "grpo", "model": "/model", "output_dir": "/run", **tree})
