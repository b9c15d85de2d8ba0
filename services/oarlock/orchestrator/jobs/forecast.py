"""Predicts the learner's next step time, and whether a preemption warning would leave time to finish the step."""

from collections import deque

from oarlock.state.ledger import Intent, Ledger

_RECENT_STEPS = 3
_MARGIN = 1.25
_UNTIMED_SAVE_SHARE = 0.25  # Share of the grace period that a save is assumed to need, until one has been timed.
# Saving before every step must not take over a third of the learner's time. Quicker steps are cheap to replay.
_LEAST_STEP_IN_SAVES = 2
_LEAST_STEP_S = 2


class StepForecast:
    def __init__(self, ledger: Ledger) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)  # Seconds and tokens.
        last = ledger.last_committed()
        for step in range(last - _RECENT_STEPS + 1, last + 1):
            if intent := ledger.intent(step):
                self.note(intent, intent.metrics.get("learner_seconds", 0))

    def note(self, intent: Intent, seconds: float) -> None:
        """Records the duration of a step that was trained or replayed."""
        if tokens := intent.batch_metrics["tokens"]:
            self._recent.append((seconds, tokens))

    def seconds(self, intent: Intent | None) -> float:
        """Predicts a step's duration: the longest recent one, scaled up if `intent` has a larger batch. 0 at first."""
        wanted = intent.batch_metrics["tokens"] if intent else 0
        return max((seconds * max(1, wanted / tokens) for seconds, tokens in self._recent), default=0)


def calls_for_checkpoint(work_s: float, save_s: float | None, stop_s: float) -> bool:
    """Whether to checkpoint before `work_s` of work, because the grace period is too short to finish it and save."""
    if not stop_s or work_s < max(_LEAST_STEP_S, _LEAST_STEP_IN_SAVES * (save_s or 0)):
        return False
    return _MARGIN * (work_s + (_UNTIMED_SAVE_SHARE * stop_s if save_s is None else save_s)) > stop_s
