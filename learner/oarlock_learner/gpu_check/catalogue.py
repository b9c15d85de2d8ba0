"""The list of checks, with their arguments. It imports no torch, so that only the worker process uses the GPU."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock_learner.gpu_check.shapes import SHAPES

SMALL_MODEL, USUAL_MODEL, _ = SHAPES


@dataclass(frozen=True)
class Bench:
    device: str  # "cuda" or "cpu"
    small: bool  # Tiny models and batches stand in for the real ones.
    scratch: Path


@dataclass(frozen=True)
class Check:
    group: str  # The module that has the function.
    function: str  # It takes a Bench and the arguments, and returns its measurements as text.
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    package: str = "oarlock_learner.gpu_check"


class CheckFailed(Exception):
    """A measurement is outside its limit."""


class CheckSkipped(Exception):
    """This machine lacks what the check needs."""


def require(holds: bool, measured: str) -> str:
    """Returns `measured`, the measurements as text, if the check holds, and otherwise raises CheckFailed with them."""
    if not holds:
        raise CheckFailed(measured)
    return measured


def _update(name: str, shape: str = SMALL_MODEL, **arguments: Any) -> Check:
    return Check("engine", "updates", f"Two updates, {shape}, {name}", {"shape": shape, **arguments})


_LORA = {"rank": 16, "alpha": 32}

CHECKS = [
    Check("kernels", "machine", "Machine"),
    *(Check("kernels", "attention_kernels", f"Attention, {shape}", {"shape": shape}) for shape in SHAPES),
    *(Check("kernels", "head", f"Head, {shape}", {"shape": shape}) for shape in (SMALL_MODEL, USUAL_MODEL)),
    Check("kernels", "layers", f"Norm and gated layer, {USUAL_MODEL}", {"shape": USUAL_MODEL}),
    Check("kernels", "compiled_kernels", "Compiled kernels are in use"),
    *(_update(f"ZeRO-{stage}", learner={"zero_stage": stage}) for stage in range(3)),
    _update("ZeRO-3, gradient checkpointing", learner={"zero_stage": 3, "gradient_checkpointing": True}),
    _update("fp32", learner={"dtype": "fp32"}),
    _update("optimizer on the host", learner={"offload_optimizer": True}),
    _update("offloaded and reloaded between steps", rollout={"take_turns": True}, reference={"offload": True}),
    _update("saved and restored between steps", restart=True),
    _update("LoRA, gradient checkpointing", USUAL_MODEL, lora=_LORA, learner={"gradient_checkpointing": True}),
    _update("LoRA, ZeRO-3", lora=_LORA, learner={"zero_stage": 3}),
    *(Check("engine", "long_sum", f"A sum over many passes, ZeRO-{stage}", {"stage": stage}) for stage in (0, 2)),
    Check("engine", "no_device_syncs", "No wait inside a pass"),
    Check("timing", "step", f"Step time, {SMALL_MODEL}, all weights", {"shape": SMALL_MODEL, "prompts": 8}),
    Check("timing", "step", f"Step time, {USUAL_MODEL}, LoRA", {"shape": USUAL_MODEL, "prompts": 4, "lora": _LORA}),
    Check("rollout", "weight_sync", "vLLM follows the learner's weights"),
]
