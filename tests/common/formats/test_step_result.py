from oarlock_common.formats.step_result import StepResult, UpdateCounts, skipped_by

# As the first release's learner sent a PPO step, and its ledger stored it.
STORED = {
    **{"loss": 0.5, "updates": 2, "skipped_updates": 1, "skipped_update/1": 1.0, "micro_batch_tokens": 512},
    **{"critic_loss": 0.25, "critic_updates": 1, "critic_skipped_updates": 2},
    **{"skipped_update/-3": 1.0, "skipped_update/-1": 1.0},
}


def test_the_released_keys_are_read_and_written():
    result = StepResult.from_flat({name: float(value) for name, value in STORED.items()})
    updates = {"policy": UpdateCounts(2, 1, (1,)), "critic": UpdateCounts(1, 2, (0, 2))}
    assert result == StepResult({"loss": 0.5, "critic_loss": 0.25}, updates, 512)
    assert sorted(map(repr, result.flat().items())) == sorted(map(repr, STORED.items()))


def test_each_model_skips_only_its_own_updates_in_a_replay():
    numbers = StepResult.from_flat(STORED).skip_updates
    assert (sorted(numbers), skipped_by("policy", numbers), skipped_by("critic", numbers)) == (
        [-3, -1, 1],
        (1,),
        (0, 2),
    )


def test_a_step_that_is_not_committed_has_nothing_to_replay():
    assert StepResult.from_flat({}) == StepResult()
