"""Parameters that are divided among the ranks, as ZeRO-3 holds them, before DeepSpeed has an engine for them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
from deepspeed.utils import groups
from torch import nn

from oarlock_learner.distributed.zero_config import options_checked


class Sharder:
    """A placer that leaves each rank only its shard of a parameter. Every call is a collective."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        if self._first is not None:
            self._first.convert_to_zero_parameters([parameter])
            return
        # DeepSpeed refuses to make the groups of a node's ranks twice in one process.
        within_node = self._config["zero_optimization"].get("zero_hpz_partition_size", 1) > 1
        with options_checked():
            deepspeed.zero.Init(
                module=nn.ParameterList([parameter]),
                config_dict_or_path=self._config,
                zero_param_parallel_group=groups._get_zero_param_intra_parallel_group() if within_node else None,
            )
        self._first = parameter


def gathered(parameters: Iterable[Any], to_change: bool = False) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the parameters are whole. With `to_change`, rank 0's changes to them are kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0 if to_change else None)


@contextlib.contextmanager
def gathered_layer_by_layer(model: nn.Module) -> Iterator[None]:
    """Lets a sharded model run forward passes without an engine: each layer is whole only while it runs."""
    running: list[contextlib.ExitStack] = []

    def gather(parameters: list[Any]) -> None:
        running.append(contextlib.ExitStack())
        # Leaves out a parameter that an enclosing module shares, and so has gathered already.
        running[-1].enter_context(gathered(each for each in parameters if not each.numel()))

    with contextlib.ExitStack() as hooks:
        for module, parameters in _layers(model):
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, own=parameters: gather(own)))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.pop().close(), always_call=True))
        yield


def _layers(module: nn.Module) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Yields each block of a stack with all its sharded parameters, and any other module with those of its own."""

    def sharded(owner: nn.Module, recurse: bool) -> list[Any]:
        return [each for each in owner.parameters(recurse) if hasattr(each, "ds_id")]

    if isinstance(module, nn.ModuleList):
        yield from ((block, parameters) for block in module if (parameters := sharded(block, recurse=True)))
        return
    if parameters := sharded(module, recurse=False):
        yield module, parameters
    for child in module.children():
        yield from _layers(child)
