"""Quick imports of large libraries."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def large_imports() -> Iterator[None]:
    """Pauses the garbage collector, and then hides from it all that exists.

    torch and its relatives make millions of lasting objects. Collecting among them takes a quarter of their import, and
    a good part of a second each time that DeepSpeed asks for it. Make no tensors inside this.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
