"""Non-blocking copies from the host to the device."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a host tensor's copy on `device`, queued behind the device's pending work."""
    if device.type == "cuda":  # From pageable memory, CUDA may first finish that work.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type in ("cuda", "meta"))
