"""Fuses a function into a few GPU kernels with `torch.compile`, after checking them against its eager results."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock_common.errors import describe

log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
# Row counts of the trial: one large enough to compile as for a real pass, and one to show that any count works.
_TRIAL_ROWS = (300, 37)

Results = tuple[Tensor, ...]
# Takes a random matrix [rows, columns], and returns arguments for the function, with that matrix first.
Example = Callable[[Tensor], tuple[Any, ...]]


def _compile(function: Callable[..., Results]) -> Callable[..., Results]:
    """Compiles with dynamic shapes, on one thread so that each rank does not keep a pool of compiler processes."""
    return torch.compile(function, dynamic=True, fullgraph=True, options={"compile_threads": 1})


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference divided by the norm of `expected`. NaN if either is not finite."""
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


class Compiled:
    """A pure function of tensors, whose first argument is a matrix, run through `torch.compile` where that works.

    It is for use inside a custom backward or forward pass, on activations alone, so ZeRO-3 never meets it.
    """

    def __init__(self, function: Callable[..., Results], example: Example) -> None:
        self._plain = function
        self._example = example
        self._fused: Callable[..., Results] | None = None
        self.problems: dict[tuple[torch.device, torch.dtype], str] = {}  # Why compiling failed, or "" if it works.

    def prepare(self, like: Tensor) -> bool:
        """Returns whether matrices of this device and dtype get the fused kernels. The first call tests them."""
        if like.device.type not in DEVICE_TYPES or torch.is_inference_mode_enabled():  # Too short a job to repay it.
            return False
        key = (like.device, like.dtype)
        if key not in self.problems:
            self._note(key, self._trial(like))
        return not self.problems[key]

    def __call__(self, matrix: Tensor, *others: Any) -> Results:
        if min(matrix.shape) > 1 and self.prepare(matrix):  # A size of 0 or 1 would trigger a recompile.
            try:
                return self._run_fused(matrix, *others)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._note((matrix.device, matrix.dtype), describe(error))
        return self._plain(matrix, *others)

    def _note(self, key: tuple[torch.device, torch.dtype], problem: str) -> None:
        self.problems[key] = problem
        if problem:
            log.warning("%s runs unfused, which is slower: %s", self._plain.__name__.lstrip("_"), problem)

    def _run_fused(self, *arguments: Any) -> Results:
        self._fused = self._fused or _compile(self._plain)
        return self._fused(*(each.detach() if torch.is_tensor(each) else each for each in arguments))

    @torch.no_grad()
    def _trial(self, like: Tensor) -> str:
        generator = torch.Generator(like.device).manual_seed(0)
        limit = 1e-4 if like.dtype == torch.float32 else 1e-2
        for rows in _TRIAL_ROWS:
            matrix = torch.randn(rows, like.shape[-1], generator=generator, device=like.device, dtype=like.dtype)
            arguments = self._example(matrix * 3)
            try:
                found = self._run_fused(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # For example, Triton or a C compiler is missing.
                return f"torch.compile failed ({describe(error).splitlines()[0]})"
            for error_share in map(relative_error, found, self._plain(*arguments)):
                if not error_share < limit:
                    return f"its compiled kernels are off by {error_share:.1%}"
        return ""
