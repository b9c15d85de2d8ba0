"""The sizes in real models' config.json files, for plans that need no weights."""

import json

_NAMES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _config(model_type, sizes, vocab_size, context, tied=False, **more):
    common = {"vocab_size": vocab_size, "max_position_embeddings": context, "tie_word_embeddings": tied}
    return {"model_type": model_type, **dict(zip(_NAMES, sizes, strict=True)), **common, **more}


CONFIGS = {
    "Qwen3-0.6B": _config("qwen3", (28, 1024, 3072, 16, 8), 151936, 40960, tied=True, head_dim=128),
    "Qwen3-4B": _config("qwen3", (36, 2560, 9728, 32, 8), 151936, 40960, tied=True, head_dim=128),
    "Qwen2.5-7B-Instruct": _config("qwen2", (28, 3584, 18944, 28, 4), 152064, 32768),
    "Qwen3-8B": _config("qwen3", (36, 4096, 12288, 32, 8), 151936, 40960, head_dim=128),
    "Qwen3-32B": _config("qwen3", (64, 5120, 25600, 64, 8), 151936, 40960, head_dim=128),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe",
        (48, 2048, 6144, 32, 4),
        151936,
        40960,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "Llama-3.3-70B-Instruct": _config("llama", (80, 8192, 28672, 64, 8), 128256, 131072),
}


def config_folder(parent, name, **changes):
    """A folder with only the model's config.json."""
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return folder
