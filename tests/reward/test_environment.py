"""Episodes in the reward service."""

import json

import pytest

from oarlock.jobs.scorers import scorer_of
from oarlock_common.errors import InputError
from oarlock_protos.v1 import reward_pb2 as pb
from tests.support.processes import ROOT
from tests.support.settings import make_settings

COUNTER = """
import os, pathlib
class Counter:
    def __init__(self, start=0):
        self.total = start
    def reset(self, level):
        return f"Count to {level}."
    def step(self, text, level):
        marker = pathlib.Path(__file__).with_name("died")
        if text == "die" and not marker.exists():
            marker.touch()
            os._exit(1)
        if text.startswith("="):
            return eval(text[1:])
        self.total += 1
        feedback = str(os.getpid() if text == "pid" else self.total)
        return {"feedback": feedback, "reward": 0.5, "done": self.total == level}
    def close(self):
        pathlib.Path(__file__).with_name("closed").write_text(str(self.total))
"""
OPENRLHF = """
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor
class AgentInstance(AgentInstanceBase):
    async def reset(self, states, **kwargs):
        return {"observation": states["observation"] + "!"}
    async def step(self, states, **kwargs):
        seen = states["observation_text"] + states["action_text"]
        return {"rewards": [len(seen)], "scores": 1, "environment_feedback": f"<s>{states['label']}",
                "done": "007" in seen, "sampling_params": states.get("sampling_params"), "extra_logs": {"x": 2}}
class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(AgentInstance)
"""


def load(rewards, use, **options):
    settings = make_settings(environment={"use": use, "options": options})
    rewards.take_job(environment=scorer_of(settings).environment)


class Episode:
    def __init__(self, rewards, name="e"):
        start = pb.ScoreSample(arguments_json=json.dumps(rewards.row), rendered_prompt="<s>p")
        self._stub, self.request = rewards.stub, pb.PlayRequest(job_id=rewards.job, episode=name, start=start)
        self.opening = self._stub.Play(self.request)
        self.request.replies.append(self.opening)

    def say(self, text):
        self.request.actions.append(pb.Action(text=text, spelled=f"{text}</s>"))
        if (reply := self._stub.Play(self.request)).error:
            del self.request.actions[-1]
        else:
            self.request.replies.append(reply)
        return reply


def test_each_episode_has_its_own_state_and_is_closed(rewards):
    load(rewards, f"{rewards.file(COUNTER)}:Counter", start=1)
    first, second = Episode(rewards, "a"), Episode(rewards, "b")
    assert first.opening.prompt_json == '"Count to 3."'
    assert [each.say("x").feedback.content for each in (first, second)] == ["2", "2"]
    assert not (rewards.folder / "closed").exists()
    assert first.say("x") == pb.PlayReply(reward=0.5, done=True) and (rewards.folder / "closed").read_text() == "3"
    rewards.stub.Play(pb.PlayRequest(job_id=rewards.job, episode="b", close=True))
    assert (rewards.folder / "closed").read_text() == "2"


def test_after_a_workers_death_episodes_are_played_again_and_must_come_out_the_same(rewards):
    load(rewards, rewards.file(COUNTER))
    steady, fickle, fatal = (Episode(rewards, name) for name in "abc")
    steady.say("x")
    fickle.say("pid")
    assert fatal.say("die").error == "reward failed: its worker exited with status 1"
    assert steady.say("x").feedback.content == "2"
    assert "answered differently when played again" in fickle.say("x").error


def test_a_steps_result_is_never_guessed(rewards):
    load(rewards, rewards.file(COUNTER))
    episode = Episode(rewards)
    for wrong in ("None", "('a', 1, True)", "{'reward': 1}", "{'feedback': 5}", "{'done': 1, 'reward': '1'}", "1/0"):
        assert episode.say(f"={wrong}").error.startswith(("reward step ", "reward raised ZeroDivisionError"))
    assert not episode.say("={'feedback': 'a', 'role': 'tool'}").HasField("reward")


def test_openrlhfs_agent_file_runs_unchanged(rewards):
    load(rewards, rewards.file(OPENRLHF))
    episode = Episode(rewards)
    assert (episode.opening.prompt_json, episode.opening.rendered) == ('"<s>p!"', True)
    first, last = episode.say("a"), episode.say("b")
    assert (first.feedback.content, first.reward, first.done) == ("<s>007", len("<s>p!a</s>"), False)
    assert (last.reward, last.done, dict(last.extras)) == (len("<s>p!a</s><s>007b</s>"), True, {"scores": 1, "x": 2})


def test_the_calculator_example(rewards):
    load(rewards, f"{ROOT}/examples/calculator/environment.py:Calculator")
    episode = Episode(rewards)
    assert episode.say("<calc> (0.1 + 0.2) * -10 </calc>").feedback.content == "Result: -3"
    for hostile in ("__import__('os').getpid()", "9**9**9", "1/0", "1e999", "(" * 150, "1+" * 999, "\0"):
        assert episode.say(f"<calc>{hostile}</calc>").feedback.content.startswith("Error")
    assert episode.say("It is 007.") == pb.PlayReply(reward=1, done=True, extras={"calls": 8})


@pytest.mark.parametrize(
    "source, problem",
    [
        ("class E:\n    def step(self, text): pass", "with the methods `reset` and `step`"),
        ("class E:\n    def reset(self, topic): pass\n    def step(self, text): pass", "reset: It needs `topic`"),
        ("class E:\n    def reset(self): pass\n    def step(self): pass", "must take the model's text"),
    ],
)
def test_a_broken_class_is_refused_when_loaded(rewards, source, problem):
    with pytest.raises(InputError, match=problem):
        load(rewards, f"{rewards.file(source)}:E")
