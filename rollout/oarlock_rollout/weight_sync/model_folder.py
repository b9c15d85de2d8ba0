"""Reads the starting weights from the model's folder, which spares the learner from sending them."""

import functools
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from oarlock_common.weight_sync import weights
from oarlock_protos.v1.common_pb2 import TensorSpec
from oarlock_rollout.weight_sync.staging import Write


def files_of(folder: Path, specs: Sequence[TensorSpec]) -> dict[str, Path] | None:
    """Returns the file of each tensor by its name, or None unless the folder has them all in these shapes."""
    found: dict[tuple[str, tuple[int, ...]], Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "np") as file:
            found |= {(name, tuple(file.get_slice(name).get_shape())): path for name in file.keys()}  # noqa: SIM118
    wanted = [(spec.name, tuple(spec.shape)) for spec in specs]
    return {key[0]: found[key] for key in wanted} if all(key in found for key in wanted) else None


async def buckets(files: dict[str, Path], specs: Sequence[TensorSpec]) -> AsyncIterator[tuple[int, int, Write]]:
    """Yields the buckets of the tensors, each in its spec's dtype."""
    opened = functools.cache(lambda path: safe_open(path, "pt"))
    offset = 0
    for spec in specs:
        tensor = await weights.in_a_thread(lambda name: opened(files[name]).get_tensor(name), spec.name)
        for start, size in weights.bucket_extents([spec]):
            yield offset + start, size, functools.partial(_write, tensor, spec.dtype, start)
        offset += spec.size_bytes


def _write(tensor: Any, dtype: str, start: int, place: memoryview, base: memoryview | None) -> None:
    import torch  # Not before the engine has set the thread count.

    target = torch.frombuffer(place, dtype=getattr(torch, dtype))
    target.copy_(tensor.reshape(-1)[start // target.itemsize :][: len(target)])
