"""A prompt's answers, and what is known about them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from oarlock.data.dataset import Record
from oarlock_protos.v1.common_pb2 import WeightsVersion
from oarlock_protos.v1.reward_pb2 import Turn, Verdict

FROM_ENVIRONMENT = -1  # The version of a token that was not sampled.


@dataclass(frozen=True)
class SamplingParams:
    """How a group is to be sampled."""

    needed_until: int  # The step whose commit ends the need for it.
    temperature: float
    min_version: int


@dataclass
class Completion:
    """One sample: a single reply, or an episode with the environment's feedback between its replies."""

    seed: int
    prompt_ids: list[int]
    # An entry for each token after the prompt.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    text: str = ""  # Of the last reply.
    cut_off: bool = False
    replicas: list[str] = field(default_factory=list)
    weights: Sequence[WeightsVersion] = ()  # All that may have sampled it.
    # In an episode.
    turns: list[Turn] = field(default_factory=list)
    environment: Verdict | None = None

    @property
    def trained(self) -> list[bool]:
        """Empty means all."""
        return [version != FROM_ENVIRONMENT for version in self.versions] if len(self.turns) > 1 else []

    @property
    def sampled_ids(self) -> list[int]:
        mask = self.trained
        return [token for token, keep in zip(self.token_ids, mask, strict=True) if keep] if mask else self.token_ids

    @property
    def failure(self) -> str:
        """Why its episode could not be played to the end."""
        return self.environment.error if self.environment else ""

    @property
    def transcript(self) -> str:
        return "\n".join(turn.content for turn in self.turns) if self.turns else self.text


@dataclass(eq=False)
class Group:
    record: Record
    params: SamplingParams
    completions: list[Completion]
    verdicts: list[Verdict] = field(default_factory=list)  # One for each answer.
    reward_version: str = ""  # That gave all of them.

    @property
    def rewards(self) -> list[float | None]:
        return [score_of(verdict) for verdict in self.verdicts]

    @property
    def prompt(self) -> str:
        prompt = self.record.encoded.arguments["prompt"]
        return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)


def score_of(verdict: Verdict) -> float | None:
    return verdict.score if verdict.HasField("score") else None
