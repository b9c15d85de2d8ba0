"""Which reward a step may use, judged only by the swaps and rollbacks that the user asked for and their replies."""

import math

from oarlock.tools.audit.records import Breach
from tests.simulation.job import FIRST_REWARD


def promised_versions(history, step):
    logged = next(event for event in history.of("transaction") if event.logged == step)
    promised = {FIRST_REWARD}
    for asked, from_step, possible in _changes(history):
        if from_step <= step:
            promised = possible
        elif asked.index < logged.index:  # After a crash, a step that was not yet logged is scored again.
            promised = promised | possible
    return promised


def _changes(history):
    """Yields each request, the first step that was promised to it, and the versions that may be active after it."""
    events = [
        event
        for event in history.of("fault", "change made", "change refused")
        if event.what != "fault" or event.action in ("swap", "rollback", "shadow")
    ]
    stacks = {(FIRST_REWARD,)}  # Several, after a request that was never answered.
    for asked, following in zip(events, [*events[1:], None], strict=False):
        outcome = following and following.what
        if asked.what != "fault" or asked.action == "shadow" or outcome == "change refused":
            continue
        if asked.action == "swap":
            changed = {stack if stack[-1] == asked.target else (*stack, asked.target) for stack in stacks}
        else:
            changed = {stack[:-1] for stack in stacks if len(stack) > 1}
        if outcome != "change made":
            stacks, from_step = stacks | changed, math.inf
        elif stacks := {stack for stack in changed if stack[-1] == following.version}:
            from_step = following.from_step
        else:
            raise Breach("G7", f"a {asked.action} brought in {following.version}.")
        yield asked, from_step, {stack[-1] for stack in stacks}
