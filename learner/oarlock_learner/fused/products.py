"""Matrix products that are summed as they are made."""

from torch import Tensor


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b, in place. None counts as zero."""
    return a @ b if total is None else total.addmm_(a, b)
