"""Weights under the names that checkpoints use, and the model folder made from them."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.common_pb2 import TensorSpec

_COMPANIONS = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "generation_config.json"),
)


def distinct_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Parameters and saved buffers. A tied head appears once, as the embeddings."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def as_host_tensors(model: Any, copies: dict[str, Tensor]) -> list[HostTensor]:
    """Wide types come first, so that every tensor is aligned when they are laid end to end."""
    tensors = []
    for name, tensor in sorted(revert_weight_conversion(model, copies).items(), key=lambda item: -item[1].itemsize):
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = TensorSpec(name=name, dtype=dtype, shape=tensor.shape, size_bytes=tensor.nbytes)
        tensors.append(HostTensor(spec, tensor.contiguous().view(-1).view(torch.uint8).numpy().data))
    return tensors


def write_model(folder: Path, model: Any, source: Path, tensors: Sequence[HostTensor]) -> None:
    """The starting model's folder, with new weights."""
    folder.mkdir(parents=True)
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    # The source's file, since the loaded configuration has had its dropout turned off.
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config["dtype"] = config["torch_dtype"] = str(model.dtype).removeprefix("torch.")
    config["tie_word_embeddings"] = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    state = {
        t.spec.name: torch.frombuffer(t.data, dtype=getattr(torch, t.spec.dtype)).view(list(t.spec.shape))
        for t in tensors
    }
    save_torch_state_dict(state, folder)
