"""Advantages other than GRPO's, and the weight of a KL in the reward."""

import pytest

from oarlock.jobs.custom_code import with_custom_code
from oarlock.orchestrator.estimation.advantages import advantages
from oarlock.orchestrator.estimation.kl_control import adapted
from oarlock_common.config.objective_settings import KlSettings, LossSettings
from oarlock_common.errors import InputError
from tests.support.settings import make_settings
from tests.support.soundness import assert_sound

OWN = """
def shorter(rewards, lengths):
    return [reward - length / 10 for reward, length in zip(rewards, lengths)]
def too_few(rewards):
    return rewards[1:]
def broken(rewards):
    return 1 / 0
def wants_more(rewards, answers): pass
"""


@pytest.mark.parametrize(
    "name, expected",
    [
        ("rloo", [1 - (0 + 5) / 2, 0, 0 - (1 + 5) / 2, 5 - (1 + 0) / 2]),
        ("dr_grpo", [-1, 0, -2, 3]),
        ("reinforce++_baseline", [-1, 0, -2, 3]),
        ("reinforce++", [1, 0, 0, 5]),
    ],
)
def test_each_estimator_leaves_out_an_unscored_completion(name, expected):
    assert advantages([1, None, 0, 5], [3] * 4, LossSettings(advantage=name)) == pytest.approx(expected)


def test_an_advantage_of_the_users_own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def found(name):
        return advantages(
            [1, None, 0], [2, 4, 6], with_custom_code(LossSettings(advantage=f"{tmp_path}/own.py:{name}"))
        )

    assert found("shorter") == pytest.approx([0.8, 0, -0.6])
    for name, message in {
        "too_few": "a finite number for each",
        "broken": "line 7: ZeroDivisionError",
        "wants_more": "needs `answers`, but is offered only rewards, lengths",
        "missing": "It has: shorter, too_few",
    }.items():
        with pytest.raises(InputError, match=message):
            found(name)


@pytest.mark.parametrize("kl, factor", [(0.11, 1.01), (5, 1.02), (0, 0.98)])
def test_the_kl_controller(kl, factor):
    options = KlSettings(coef=1, in_reward=True, target=0.1, horizon=1000)
    assert adapted(0.3, kl, 100, options) == pytest.approx(0.3 * factor)


@pytest.mark.slow
@pytest.mark.parametrize("advantage", ["rloo", "own.py:shorter"])
def test_a_job_with_another_advantage_passes_its_audit_and_notices_an_edit(job, advantage):
    (job.folder / "own.py").write_text(OWN)
    job.run(f"loss.advantage={advantage}")
    assert_sound(job, 3)
    if advantage != "rloo":
        assert all(s["advantage"] == s["reward"] - len(s["completion_ids"]) / 10 for s in job.samples(1))
        (job.folder / "own.py").write_text(OWN.replace("10", "20"))
        assert "loss.code: changed" in job.run(f"loss.advantage={advantage}", "train.steps=4", status=2).stderr


def test_ppos_kl_as_a_loss_has_an_estimator_with_a_gradient_towards_the_reference():
    assert [make_settings(kind="ppo", kl=kl).kl.estimator for kl in ({}, {"in_reward": False})] == ["k1", "k3"]
