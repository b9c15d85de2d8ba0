import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from oarlock.orchestrator.jobs.lr_schedule import learning_rate
from oarlock.orchestrator.rl.source import describe_step
from oarlock.orchestrator.rl.summaries import accuracy
from oarlock_common.algorithms.estimators import group_advantages, is_tied
from oarlock_common.config.settings import TrainSettings
from tests.support.settings import make_settings


def test_advantages_worked_by_hand():
    assert group_advantages([1, 0, 0, 0, 1], True) == pytest.approx([1.09544, *[-0.73030] * 3, 1.09544], abs=1e-5)
    assert group_advantages([1, 0, 0, 0, 1], False) == pytest.approx([0.6, -0.4, -0.4, -0.4, 0.6])
    assert group_advantages([0.7], True) == pytest.approx([0.7], abs=1e-5)


@given(st.lists(st.integers(-100, 100).map(lambda n: n / 10), min_size=2, max_size=16))
def test_advantages_match_torch(rewards):
    tensor = torch.tensor(rewards, dtype=torch.float64)
    expected = (tensor - tensor.mean()) / (tensor.std() + 1e-6)
    assert group_advantages(rewards, True) == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.parametrize("reward", [0, 1, 0.1, 0.35])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_tied_group_has_advantages_of_exactly_zero(reward, normalize):
    assert is_tied([reward] * 7) and group_advantages([reward] * 7, normalize) == [0.0] * 7


def test_unscored_is_not_a_zero_reward():
    assert group_advantages([1, None, 3], False) == [-1, 0, 1]
    assert group_advantages([1, None, 1], True) == group_advantages([None, 5, None], True) == [0, 0, 0]
    assert group_advantages([None], True) == [0]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_schedules_match_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10)
    for step in range(1, 11):
        ours = learning_rate(TrainSettings(lr=0.1, schedule=schedule, warmup_steps=warmup), step, 10)
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_decay_heads_for_its_floor():
    assert learning_rate(TrainSettings(lr=1, schedule="linear", min_lr_ratio=0.2), 6, 10) == pytest.approx(0.6)


def test_a_warm_up_ratio_is_rounded_up():
    rates = [learning_rate(TrainSettings(lr=1, warmup_ratio=0.03), step, 50) for step in (1, 2, 3)]
    assert rates == [0, 0.5, 1]


def test_pass_at_k_worked_by_hand():
    found = accuracy([[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    assert found == pytest.approx({"accuracy": 1 / 3, "pass@1": 1 / 3, "pass@2": 0.5, "pass@4": 2 / 3})


def test_the_opening_line():
    settings = make_settings(train={"batch_size": 256, "mini_batch_size": 128}, rollout={"group_size": 5})
    assert describe_step(settings, prompts=256) == "256 prompts x 5 = 1280 samples, 2 updates a step"
