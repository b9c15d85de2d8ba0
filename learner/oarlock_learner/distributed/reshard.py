"""Reshards a ZeRO checkpoint, so that it restores on a different number of ranks than saved it.

Each rank memory-maps the files, cuts out the shard that it would have saved, and gives that to DeepSpeed's loader.
DeepSpeed's universal checkpoints would need a second copy of the whole state on a disk that all ranks share.

ZeRO holds the fp32 weights and each of Adam's moments in flat tensors, one for each group of parameters. Stages 1
and 2 join a group's parameters and split the result among the ranks. Stage 3 splits each parameter and joins a rank's
pieces, and where its groups end depends on the number of ranks. Whatever is split is first zero-padded at its end.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Shapes = list[dict[str, torch.Size]]  # Each group's parameter shapes, by name and in order.
Flats = list[list[Tensor]]  # Flat tensors, by rank and then by group.

_MOMENTS = ("exp_avg", "exp_avg_sq")


def model_state(files: Path) -> dict[str, Any] | None:
    """Loads rank 0's unsharded state, whose `dp_world_size` is the number of ranks that saved the checkpoint."""
    path = min(files.glob("*mp_rank_00_model_states.pt"), default=None)
    return _mapped(path) if path else None


def has_same_groups(engine: Any, saved: dict[str, Any]) -> bool:
    """Returns False if ZeRO-3's `sub_group_size` has changed, which moves the boundaries of its flat tensors."""
    ours, theirs = (config["zero_optimization"].get("sub_group_size") for config in (engine.config, saved["ds_config"]))
    return ours == theirs or not engine.zero_optimization_partition_weights()


def check_fit(engine: Any, saved: dict[str, Any]) -> None:
    """Raises ValueError if the checkpoint differs from this engine in more than the number of ranks."""
    if (theirs := _layout(saved["ds_config"])) != (ours := _layout(engine.config)):
        raise ValueError(f"it was written under {theirs}, and this learner has {ours}")
    if engine.zero_optimization():
        fits = _in_order(saved["param_shapes"]) == _in_order(engine._get_zero_param_shapes())
    else:
        fits = all(name in saved["module"] for name, each in engine.module.named_parameters() if each.requires_grad)
    if not fits:
        raise ValueError("it holds other parameters than those that this learner trains")


def load_sharded(engine: Any, files: Path, saved: dict[str, Any], rank: int, ranks: int, strict: bool) -> None:
    """Reshards and loads a checkpoint, in place of `load_checkpoint` at ZeRO stages 1 to 3. A collective."""
    prefix = "bf16_" if engine.bfloat16_enabled() else ""
    shards = [
        _mapped(files / f"{prefix}zero_pp_rank_{writer}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
        for writer in range(saved["dp_world_size"])
    ]
    ours = _local_shard(engine, shards, saved["param_shapes"], rank, ranks)
    # Stage 3 keeps whole copies of small parameters, which have to be dropped and gathered anew.
    stage_3 = engine.zero_optimization_partition_weights()
    if stage_3:
        engine.optimizer.checkpoint_event_prologue()
    engine.load_module_state_dict(saved, strict=strict)
    engine.optimizer.load_state_dict([ours] * ranks, load_from_fp32_weights=True)  # It reads only this rank's entry.
    if stage_3:
        engine.optimizer.checkpoint_event_epilogue()
    for counter in ("global_steps", "global_samples", "skipped_steps"):
        setattr(engine, counter, saved[counter])


def _local_shard(engine: Any, shards: list[dict[str, Any]], shapes: Shapes, rank: int, ranks: int) -> dict[str, Any]:
    """Builds this rank's optimizer shard from the saved ones.

    The result shares no tensor with `shards`, because the optimizer keeps the tensors that it is given.
    """
    if engine.zero_optimization_partition_weights():
        weights_key = "fp32_flat_groups"
        adam_key = "optimizer_state_dict"
        our_shapes = engine._get_zero_param_shapes()
        lengths = [flat.numel() for flat in engine.optimizer.fp32_partitioned_groups_flat]

        def cut(flats: Flats) -> list[Tensor]:
            return _cut_each_parameter(flats, shapes, our_shapes, rank, ranks)

    else:
        weights_key = "single_partition_of_fp32_groups"
        adam_key = "base_optimizer_state"
        lengths = [group["params"][0].numel() for group in engine.basic_optimizer.param_groups]

        def cut(flats: Flats) -> list[Tensor]:
            return _cut_each_group(flats, shapes, lengths, rank)

    weights = cut([shard[weights_key] for shard in shards])
    adams = [shard[adam_key] for shard in shards]
    if [len(flat) for flat in weights] != lengths or any(len(adam["param_groups"]) != 1 for adam in adams):
        raise ValueError("DeepSpeed lays its state out in a way that Oarlock does not know")

    state: dict[int, dict[str, Tensor]] = {}
    if any(adam["state"] for adam in adams):  # Adam has none until an update is applied.
        states = [[adam["state"][group] for group in range(len(shapes))] for adam in adams]
        if len({float(each["step"]) for writer in states for each in writer}) != 1:
            raise ValueError("its shards differ in their number of updates")
        # Adam increments `step` in place, so groups that shared one tensor would each advance it.
        state = {group: {"step": states[0][0]["step"].clone()} for group in range(len(lengths))}
        for moment in _MOMENTS:
            for group, flat in enumerate(cut([[each[moment] for each in writer] for writer in states])):
                state[group][moment] = flat
    options = adams[0]["param_groups"][0] | {"params": list(range(len(lengths)))}
    return shards[0] | {weights_key: weights, adam_key: {"state": state, "param_groups": [options]}}


def _cut_each_group(flats: Flats, shapes: Shapes, lengths: list[int], rank: int) -> list[Tensor]:
    ours = [torch.zeros(length, dtype=torch.float32) for length in lengths]
    for share, group, pieces in zip(ours, shapes, zip(*flats, strict=True), strict=True):
        _fill(share, rank, pieces, sum(shape.numel() for shape in group.values()))
    return ours


def _cut_each_parameter(flats: Flats, shapes: Shapes, our_shapes: Shapes, rank: int, ranks: int) -> list[Tensor]:
    pieces: dict[str, list[Tensor]] = {}
    for writer in flats:
        for flat, group in zip(writer, shapes, strict=True):
            for name, piece in zip(group, flat.detach().split(_widths(group, len(flats))), strict=True):
                pieces.setdefault(name, []).append(piece)
    ours = []
    for group in our_shapes:
        widths = _widths(group, ranks)
        ours.append(torch.zeros(sum(widths), dtype=torch.float32))
        for (name, shape), share in zip(group.items(), ours[-1].split(widths), strict=True):
            _fill(share, rank, pieces[name], shape.numel())
    return ours


def _widths(group: dict[str, torch.Size], ranks: int) -> list[int]:
    return [math.ceil(shape.numel() / ranks) for shape in group.values()]


def _fill(share: Tensor, rank: int, pieces: Sequence[Tensor], size: int) -> None:
    """Fills `share` with this rank's slice of the first `size` elements of the concatenated pieces."""
    if sum(map(len, pieces)) < size:
        raise ValueError("its shards are too short for its parameters")
    start = rank * len(share)
    offset = 0
    for piece in pieces:
        low = max(start, offset)
        high = min(start + len(share), offset + len(piece), size)
        if low < high:
            share[low - start : high - start] = piece.detach()[low - offset : high - offset]
        offset += len(piece)


def _layout(config: dict[str, Any]) -> str:
    zero = config["zero_optimization"]
    offload = " with offload" if "offload_optimizer" in zero else ""
    return f"ZeRO-{zero['stage']} in {'bf16' if config['bf16']['enabled'] else 'fp32'}{offload}"


def _in_order(shapes: Shapes) -> list[tuple[str, torch.Size]]:
    return [item for group in shapes for item in group.items()]


def _mapped(path: Path) -> dict[str, Any]:
    """Loads a checkpoint file memory-mapped, so that a tensor's bytes are read only when used."""
    return torch.load(path, "cpu", mmap=True, weights_only=False)
