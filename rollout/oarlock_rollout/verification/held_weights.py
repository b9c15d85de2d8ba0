"""Reads the tensors with which a vLLM model computes, in whatever form its device keeps them."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

# On a CPU, reading a column of a packed matrix costs as much as a token. A check reads the whole of a matrix if that
# takes at most this many multiplications, and otherwise a window of columns that moves on at each check.
_WHOLE_READ_PRODUCTS = 1 << 24
_WINDOW_COLUMNS = 32


@dataclass(eq=False)
class HeldTensor:
    """A parameter or persistent buffer of a vLLM model."""

    name: str
    template: Tensor  # On the meta device, in the form that vLLM's loaders fill, and with their attributes.
    device: torch.device
    is_parameter: bool
    is_shuffled: bool  # A kernel may have its elements in another order, and padded with zeros.
    columns: slice | None  # The matrix columns that this check reads, on a CPU.
    places: list[tuple[Any, str]] = field(default_factory=list)  # (module, attribute) pairs. Tied weights have several.

    def readings(self) -> Iterator[Tensor]:
        """Yields each copy that the model computes with, narrowed to `columns`."""
        for module, attribute in self.places:
            tensor = getattr(module, attribute).data
            if self.columns is None:
                yield tensor
            elif isinstance(module, LinearBase | ParallelLMHead) and hasattr(module, "cpu_linear"):
                # Only the kernel knows its packed copy, and a product with rows of the identity gives that exactly.
                width = self.template.shape[1]
                chosen = torch.nn.functional.one_hot(torch.arange(width)[self.columns], width).to(self.template.dtype)
                yield as_kernels_see(module.cpu_linear(chosen, tensor, None).T)
            else:
                yield as_kernels_see(tensor[:, self.columns])


def as_kernels_see(values: Tensor) -> Tensor:
    """Returns the values with subnormal numbers and -0 as 0, which is how a CPU's matrix product returns them."""
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).tiny, 0)


def held_tensors(model: Any, turn: int) -> list[HeldTensor]:
    """Lists the model's tensors. `turn` counts the checks, and chooses the columns that a CPU reads."""
    found: dict[int, HeldTensor] = {}
    for path, module in model.named_modules():
        originals = dict.__or__(*get_layerwise_info(module).restore_metadata)
        own = {name: tensor for name, tensor in _saved_tensors(module).items() if tensor is not None}
        if isinstance(module, MLAAttention):  # After each load it derives parameters that no checkpoint has.
            own = {name: tensor for name, tensor in own.items() if name in originals}
        # Experts and convolutions, for which each kernel has a layout of its own.
        is_shuffled = any(originals.get(name, tensor).ndim > 2 for name, tensor in own.items())
        for name, tensor in own.items():
            if id(tensor) not in found:
                template = _template(originals.get(name, tensor), module)
                is_matrix = tensor.is_cpu and template.ndim == 2 and template.is_floating_point() and not is_shuffled
                found[id(tensor)] = HeldTensor(
                    name=f"{path}.{name}".lstrip(".").replace(".base_layer.", "."),
                    template=template,
                    device=tensor.device,
                    is_parameter=name in module._parameters,
                    is_shuffled=is_shuffled or (not is_matrix and tensor.shape != template.shape),
                    columns=_window(template.shape, turn) if is_matrix else None,
                )
            found[id(tensor)].places.append((module, name))
    return list(found.values())


@contextlib.contextmanager
def templates_in_place(tensors: list[HeldTensor]) -> Iterator[None]:
    """Temporarily swaps the model's tensors for meta templates, so that its loaders can run and change nothing."""
    with contextlib.ExitStack() as undo:
        for held in tensors:
            for module, name in held.places:
                table = module._parameters if name in module._parameters else module._buffers
                undo.callback(table.__setitem__, name, table[name])
                table[name] = to_meta_tensor(held.template)  # Untied, as in a reload.
        yield


def _saved_tensors(module: Any) -> dict[str, Tensor | None]:
    unsaved = module._non_persistent_buffers_set
    return module._parameters | {name: each for name, each in module._buffers.items() if name not in unsaved}


def _template(original: Tensor, module: Any) -> Tensor:
    template = to_meta_tensor(original)
    restore_layer_refs(template, module)
    if loader := getattr(template, "weight_loader", None):  # A reload leaves its wrapper on, which then does nothing.
        template.weight_loader = inspect.unwrap(loader, stop=lambda each: each.__name__ != "online_process_loader")
    return template


def _window(shape: torch.Size, turn: int) -> slice:
    rows, columns = shape
    if rows * columns * columns <= _WHOLE_READ_PRODUCTS:
        return slice(None)
    start = turn % -(-columns // _WINDOW_COLUMNS) * _WINDOW_COLUMNS
    return slice(start, start + _WINDOW_COLUMNS)
