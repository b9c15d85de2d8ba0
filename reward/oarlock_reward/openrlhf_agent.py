"""Stand-ins for `openrlhf.utils.agent`, so that an environment (agent) written for OpenRLHF runs unchanged."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from oarlock_protos.v1.reward_pb2 import PlayReply, PlayRequest, Turn
from oarlock_reward import results
from oarlock_reward.workers.handler import Unusable


class AgentInstanceBase:
    async def reset(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return states


class MultiTurnAgentExecutor:
    def __init__(self, agent_instance_cls: type) -> None:
        self.agent_instance_cls = agent_instance_cls


def offer_module() -> None:
    """Makes `import openrlhf.utils.agent` give this module."""
    sys.modules["openrlhf.utils.agent"] = sys.modules[__name__]


def unwrap(kind: Any) -> Any:
    """Returns the agent instance class if `kind` is an executor class, and otherwise `kind` itself."""
    return kind().agent_instance_cls if MultiTurnAgentExecutor in getattr(kind, "__mro__", ()) else kind


class Contract:
    """OpenRLHF's calling convention for an environment. Texts are in the model's format, with special tokens."""

    def reset(self, instance: Any, request: PlayRequest) -> Any:
        return instance.reset({"observation": request.start.rendered_prompt, "label": _label(request)})

    def step(self, instance: Any, request: PlayRequest, turn: int) -> Any:
        opening, *replies = request.replies
        seen = json.loads(opening.prompt_json) if opening.prompt_json else request.start.rendered_prompt
        seen += "".join(request.actions[i].spelled + replies[i].feedback.content for i in range(turn))
        action = request.actions[turn].spelled
        return instance.step(
            {"observation_text": seen, "action_text": action, "label": _label(request), "sampling_params": None}
        )

    def read_reset(self, result: Any, request: PlayRequest) -> PlayReply:
        if not isinstance(result, Mapping) or not isinstance(text := result.get("observation"), str) or not text:
            raise Unusable(f"reset {results.refusal(result, 'a dict with text under `observation`')}")
        return PlayReply(prompt_json="" if text == request.start.rendered_prompt else json.dumps(text), rendered=True)

    def read_step(self, result: Any) -> PlayReply:
        if not isinstance(result, Mapping) or not {"rewards", "environment_feedback", "done"} <= {*result}:
            raise Unusable(f"step {results.refusal(result, 'a dict with rewards, environment_feedback and done')}")
        if result.get("sampling_params") is not None:
            raise Unusable("step returned `sampling_params`, but every turn is sampled as the learner expects")
        [verdict], done = results.openrlhf_verdicts(result, 1), bool(result["done"])
        if not verdict.HasField("score"):
            raise Unusable(f"step {verdict.error}, as its reward")
        feedback = None if done else Turn(role="user", content=result["environment_feedback"])
        return PlayReply(feedback=feedback, rendered=True, reward=verdict.score, extras=verdict.extras, done=done)


def _label(request: PlayRequest) -> Any:
    return json.loads(request.start.arguments_json).get("answer")
