"""Writes a Hugging Face model folder: the starting model's, with new weights."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

from oarlock_common.judging import FORMAT_KEY, JudgeFormat
from oarlock_common.settings import JobSettings
from oarlock_learner.weights import Weights

_COMPANIONS = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    "chat_template.*",
)


def write_model(folder: Path, weights: Weights, source: Path, stop_ids: Sequence[int], settings: JobSettings) -> None:
    """Every rank calls this, and the one that gets the tensors writes them."""
    model, adapter = weights.model, weights.adapter
    tensors, adapter_tensors = weights.whole(), weights.trained() if adapter else {}
    if not tensors:
        return
    folder.mkdir(parents=True)
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    # From the source's file, since the loaded configuration has had its dropout turned off.
    config = _read(source / "config.json")
    config["dtype"] = config["torch_dtype"] = str(max(tensors.values(), key=torch.numel).dtype).removeprefix("torch.")
    _write(folder / "config.json", _with_head(config, model, settings))
    if model.can_generate():
        generation = _read(source / "generation_config.json")
        if stop_ids:
            generation["eos_token_id"] = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
            generation.pop("_from_model_config", None)
        _write(folder / "generation_config.json", generation)
    for name, tensor in tensors.items():
        if tensor.nbytes != tensor.untyped_storage().nbytes():  # One expert's part of a fused tensor.
            tensors[name] = tensor.clone()
    save_torch_state_dict(tensors, folder)
    if adapter:
        (folder / "adapter").mkdir()
        (folder / "adapter" / "adapter_config.json").write_text(adapter.config_json, encoding="utf-8")
        save_file(adapter_tensors, folder / "adapter" / "adapter_model.safetensors", metadata={"format": "pt"})


def _with_head(config: dict[str, Any], model: Any, settings: JobSettings) -> dict[str, Any]:
    config = {name: value for name, value in config.items() if name not in (FORMAT_KEY, "num_labels")}
    if settings.traits.head != "causal":
        config["architectures"] = [type(model).__name__]
    if settings.traits.head in ("score", "steps"):
        config[FORMAT_KEY] = JudgeFormat.of(settings).model_dump(mode="json")
    if output := model.get_output_embeddings():
        return config | {"tie_word_embeddings": output.weight is model.get_input_embeddings().weight}
    return config | {"id2label": model.config.id2label, "label2id": model.config.label2id}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
