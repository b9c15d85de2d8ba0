"""The checkpoint layout (ZeRO stage, optimizer offload) that a run changed to after it ran out of memory."""

import json
from typing import Any

from oarlock.state.ledger import Ledger

EVENT = "memory savings"
LAYOUT = ("learner.zero_stage", "learner.offload_optimizer")  # A checkpoint loads only under those that wrote it.


def chosen_layout(ledger: Ledger) -> dict[str, Any]:
    """Returns, by dotted name, the memory savings that the checkpoints were written under.

    They take the place of the run's stored settings.
    """
    return layout_in(ledger.last_event(EVENT)) if ledger.checkpoints() else {}


def layout_in(event: str) -> dict[str, Any]:
    """Returns, by dotted name, the memory savings in a ledger event that affect the checkpoint layout."""
    chosen = json.loads(event or "{}").get("chosen", {})
    return {name: chosen[name] for name in LAYOUT if name in chosen}
