"""Checks that the buffers from which vLLM's LoRA kernels read hold a given adapter."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name

from oarlock_rollout.verification.fingerprints import Findings, fingerprint

_BUFFERS = ("lora_a_stacked", "lora_b_stacked")  # Each has a tensor for each projection that the layer fuses.


class ExpectedAdapter:
    """The expected contents of one vLLM worker's LoRA layers, kept as fingerprints and not as values."""

    @torch.no_grad()
    def __init__(self, model: Any, tensors: Mapping[str, Tensor], config_json: str) -> None:
        config = json.loads(config_json)
        self._manager = manager = model.lora_manager
        self._expected: list[tuple[str, Tensor, Tensor]] = []  # A fault message, a buffer of all slots, a fingerprint.
        self.kinds: dict[str, list[Any]] = {}  # The adapted layers, by the last part of their names.
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        unused = {parse_fine_tuned_lora_name(name, mapper and mapper.get_rename_mapper()): name for name in tensors}
        for path, layer in manager.modules.items():
            if isinstance(layer, BaseLinearLayerWithLoRA):
                parts = manager.packed_modules.get(path, [path])
                names = [[unused.pop((part, is_a), None) for part in parts] for is_a in (True, False)]
                self._expect(path, layer, names, tensors, config["lora_alpha"] / config["r"])
        self._unused = list(unused.values())

    def _expect(
        self, path: str, layer: Any, names: list[list[str | None]], tensors: Mapping[str, Tensor], scale: float
    ) -> None:
        """Records a layer's expected fingerprints, by having a copy of it shard and pad the tensors into new buffers.

        `names` holds the names of its A matrices and of its B matrices.
        """
        twin = copy.copy(layer)
        for buffers in _BUFFERS:
            setattr(twin, buffers, tuple(torch.zeros_like(each[:1]) for each in getattr(layer, buffers)))
        if any(names[0]):
            self.kinds.setdefault(path.rpartition(".")[2], []).append(layer)
            dtype = layer.lora_a_stacked[0].dtype
            a = [name and tensors[name].to(dtype) for name in names[0]]
            b = [name and tensors[name].to(dtype) * scale for name in names[1]]
            twin.set_lora(0, *((a, b) if len(a) > 1 else (a[0], b[0])))
        for buffers, sources in zip(_BUFFERS, names, strict=True):
            for index, (held, filled) in enumerate(zip(getattr(layer, buffers), getattr(twin, buffers), strict=True)):
                source = sources[index] if len(sources) == layer.n_slices else " or ".join(filter(None, sources))
                fault = f"{source or 'an unadapted layer'} differs from the learner's in vLLM's {path}"
                self._expected.append((fault, held, fingerprint(filled, held.device, held.dtype)))

    @torch.no_grad()
    def compare(self, adapter_id: int) -> Findings:
        """Compares the slot that requests for `adapter_id` use with what it should hold."""
        if adapter_id not in self._manager.lora_index_to_id:
            return Findings([f"vLLM has not loaded the adapter of {', '.join(self.kinds)}"], 0, self._unused)
        slot = self._manager.lora_index_to_id.index(adapter_id)
        equal = [fingerprint(held[slot], held.device, held.dtype) == expected for _, held, expected in self._expected]
        faults = [each[0] for each, same in zip(self._expected, torch.stack(equal).tolist(), strict=True) if not same]
        return Findings(faults, len(equal), self._unused)

    @torch.inference_mode()
    def disturb(self, kind: str) -> Callable[[], None]:
        """Fills one kind of layer with noise that no output could hide. Returns a function that undoes that."""
        saved = []
        for layer in self.kinds[kind]:
            for buffers in _BUFFERS:
                for buffer in getattr(layer, buffers):
                    saved.append((buffer, buffer.clone()))
                    noise = torch.Generator(buffer.device).manual_seed(len(saved))
                    buffer.normal_(std=2 * buffer.shape[-1] ** -0.5, generator=noise)

        @torch.inference_mode()
        def restore() -> None:
            for buffer, values in saved:
                buffer.copy_(values)

        return restore
