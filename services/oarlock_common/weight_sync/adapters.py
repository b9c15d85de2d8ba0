"""Merges a LoRA adapter into its base weights. The learner's export and the replicas share this one definition."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from oarlock_common.errors import OarlockError

Tensor = Any  # A torch tensor; this package does not import torch.


def merged(
    base: Iterable[tuple[str, Tensor]], adapter: Mapping[str, Tensor], config_json: str
) -> Iterator[tuple[str, Tensor]]:
    """Yields each base tensor, with scale * B @ A added where the adapter has that layer. Merged ones are fp32."""
    config = json.loads(config_json)
    unused: dict[str, str] = {}  # From a layer's path without its first part, which some checkpoints leave out.
    for key in adapter:
        if key.endswith(".lora_A.weight"):
            unused[key.removeprefix("base_model.model.").replace(".lora_A", "").partition(".")[2]] = key
    for name, tensor in base:
        if found := unused.pop(name.partition(".")[2], None) or unused.pop(name, None):
            change = adapter[found.replace("lora_A", "lora_B")].float() @ adapter[found].float()
            change = (change.T if config["fan_in_fan_out"] else change).to(tensor.device)
            tensor = tensor.float() + change * (config["lora_alpha"] / config["r"])
        yield name, tensor
    if unused:
        raise OarlockError(f"The adapter has layers that its base lacks, such as {next(iter(unused.values()))}.")
