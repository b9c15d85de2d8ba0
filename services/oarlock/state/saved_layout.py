"""The checkpoint layout that a run changed to after it ran out of memory."""

import json
from typing import Any

from oarlock.state.ledger import Ledger

EVENT = "memory savings"
LAYOUT = ("learner.zero_stage", "learner.offload_optimizer")  # A checkpoint loads only under those that wrote it.


def chosen_layout(ledger: Ledger) -> dict[str, Any]:
    """By dotted name, the savings that the run's checkpoints were written under, in place of its stored settings."""
    return layout_in(ledger.last_event(EVENT)) if ledger.checkpoints() else {}


def layout_in(event: str) -> dict[str, Any]:
    """By dotted name, the savings in a ledger's event that shape a checkpoint."""
    chosen = json.loads(event or "{}").get("chosen", {})
    return {name: chosen[name] for name in LAYOUT if name in chosen}
