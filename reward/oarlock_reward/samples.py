"""A completion and its dataset row, as reward functions see them."""

import functools
import json
from typing import Any

from oarlock_protos.v1.reward_pb2 import ScoreRequest, ScoreSample

Messages = list[dict[str, Any]]


class Sample:
    def __init__(self, sent: ScoreSample, request: ScoreRequest) -> None:
        self.sent = sent
        self.request = request
        self.completion = sent.completion

    @functools.cached_property
    def row(self) -> dict[str, Any]:
        """The dataset row: `prompt`, `answer` and the other columns. It is a copy, so a reward may change it."""
        return json.loads(self.sent.arguments_json or "{}")

    @property
    def answer(self) -> Any:
        if self.row.get("answer") is None:
            raise ValueError("the row has no answer. Set data.answer_key")
        return self.row["answer"]

    @property
    def after_reasoning(self) -> str:
        """The completion, less any reasoning that only its prompt or its special tokens show to be such."""
        return self.sent.after_reasoning if self.sent.HasField("after_reasoning") else self.completion

    @property
    def turns(self) -> Messages:
        """The messages that followed the prompt: an episode's turns, or the completion alone."""
        turns = [{"role": turn.role, "content": turn.content} for turn in self.sent.turns]
        return turns or [{"role": "assistant", "content": self.completion}]

    @property
    def transcript(self) -> str:
        return "\n".join(turn["content"] for turn in self.turns)


def samples_of(request: ScoreRequest) -> list[Sample]:
    return [Sample(sent, request) for sent in request.samples]


def narrowed(request: ScoreRequest, samples: list[ScoreSample]) -> ScoreRequest:
    """Returns a copy of the request with just `samples`, without the fields that only Oarlock's service needs."""
    return ScoreRequest(
        samples=samples, step=request.step, last_step=request.last_step, max_new_tokens=request.max_new_tokens
    )
