"""A checkpoint restored on another number of ranks than wrote it."""

import shutil

import numpy as np
import pytest

from oarlock_common.files import hash_file
from tests.support import oracle
from tests.support.settings import make_settings

pytestmark = pytest.mark.slow

# With its usual epsilon, Adam's step hardly depends on the gradient's scale, and would hide a wrong one.
TRAIN = {"eps": 0.01, "max_grad_norm": 0, "weight_decay": 0.1}
LR = 0.01
# Neither the norms, the feed-forward matrices nor the whole model divide among two or three ranks.
ODD = {"hidden_size": 35, "intermediate_size": 37, "num_attention_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
LORA = {"rank": 1}


def case(writers, readers, stage, *options):
    marks = pytest.mark.long if 3 in (writers, readers) else ()  # Three ranks are started only for these.
    return pytest.param(
        writers, readers, stage, options, marks=marks, id="-".join((f"{writers}to{readers}-zero{stage}", *options))
    )


def settings_for(ranks, stage, options=()):
    learner = {"ranks": ranks, "zero_stage": stage, "offload_optimizer": "offload" in options}
    # One sequence in each pass, so that the passes are the same on any number of ranks.
    learner |= {"dtype": "bf16" if "bf16" in options else "fp32", "micro_batch_tokens": 1}
    return make_settings(learner=learner, train=TRAIN, lora=LORA if "lora" in options else None)


def train(ranks, settings, model, step):
    examples = oracle.random_examples(oracle.load(model), step, groups=[(4, 9, 6)])
    assert ranks.train(step, LR, settings, examples)["updates"] == 1


def hashes(folder):
    return {path: hash_file(path) for path in folder.rglob("*") if path.is_file()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        assert np.array_equal(found[key], expected[key]), key


def assert_resumes(writer, reader, settings, model, folder, steps=2):
    """Both rank groups are started. The reader must take over exactly, and then keep up with the writer."""
    for step in range(1, steps + 1):
        train(writer, settings, model, step)
    writer.save(folder)
    files, saved = hashes(folder), writer.optimizer_state()
    assert saved["steps"] == ([steps] if steps else [])

    reader.restore(folder)
    assert_same(reader.weights(), writer.weights())
    assert_same(reader.optimizer_state(), saved)

    for ranks in (writer, reader):
        train(ranks, settings, model, steps + 1)
    found, expected = reader.optimizer_state(), writer.optimizer_state()
    assert found["steps"] == expected["steps"] == [steps + 1]
    for key in ("fp32", "exp_avg", "exp_avg_sq"):
        error = np.linalg.norm(found[key] - expected[key]) / np.linalg.norm(expected[key] - saved.get(key, 0))
        print(f"relative error of the change in {key}: {error:.1e}")
        assert error < (0.03 if settings.learner.dtype == "bf16" else 1e-4)
    assert hashes(folder) == files


# Stage 1 in bf16 without offload has an optimizer class of its own in DeepSpeed, and so has stage 0 in bf16.
CASES = [
    case(1, 2, 0),
    case(2, 1, 0, "bf16", "untied"),
    case(2, 1, 0, "lora"),
    case(2, 1, 1, "untied"),
    case(1, 2, 1, "bf16"),
    case(2, 3, 1, "bf16", "lora"),
    case(2, 1, 1, "bf16", "offload"),
    case(2, 3, 2),
    case(2, 1, 2, "bf16", "untied"),
    case(1, 2, 2, "offload", "lora"),
    case(1, 2, 3, "untied"),
    case(2, 3, 3, "bf16"),
    case(3, 2, 3, "offload"),
    case(2, 1, 3, "bf16", "offload", "lora"),
]


@pytest.mark.parametrize("writers, readers, stage, options", CASES)
def test_training_goes_on_from_the_same_state(rank_group, tiny_model, tmp_path, writers, readers, stage, options):
    model = tiny_model(**ODD, tie_word_embeddings="untied" not in options)
    writer, reader, settings = rank_group(writers), rank_group(readers), settings_for(writers, stage, options)
    writer.start(settings, model)
    reader.start(settings_for(readers, stage, options), model)
    assert_resumes(writer, reader, settings, model, tmp_path)


@pytest.mark.parametrize("writers, readers, stage, options", [case(2, 1, 0, "bf16"), case(1, 2, 2), case(2, 1, 3)])
def test_a_checkpoint_from_before_any_update(rank_group, tiny_model, tmp_path, writers, readers, stage, options):
    writer, reader, settings = rank_group(writers), rank_group(readers), settings_for(writers, stage, options)
    writer.start(settings, tiny_model(**ODD))
    # With other weights, so that restoring nothing would show.
    reader.start(settings_for(readers, stage, options), tiny_model(**ODD, initializer_range=0.2))
    assert_resumes(writer, reader, settings, tiny_model(**ODD), tmp_path, steps=0)


def test_zero_3_groups_end_elsewhere_there_and_back(rank_group, tiny_model, tmp_path):
    model, settings = tiny_model(**ODD), settings_for(1, 3)
    groups = [rank_group(size).start_with_groups_of(1500, settings_for(size, 3), model) for size in (1, 2)]
    assert groups[0] > groups[1] > 1
    assert_resumes(rank_group(1), rank_group(2), settings, model, tmp_path / "one")

    # Back into a learner that has trained, and so holds moments and gathered parameters that must be replaced.
    train(rank_group(2), settings, model, 4)
    rank_group(2).save(tmp_path / "two")
    rank_group(1).restore(tmp_path / "two")
    assert_same(rank_group(1).weights(), rank_group(2).weights())
    assert_same(rank_group(1).optimizer_state(), rank_group(2).optimizer_state())


def test_what_cannot_be_restored_is_refused_with_both_sizes(rank_group, tiny_model, tmp_path):
    model, settings, folder = tiny_model(**ODD), settings_for(2, 2), tmp_path / "first"
    rank_group(2).start(settings, model)
    for step, each in enumerate((folder, tmp_path / "second"), start=1):
        train(rank_group(2), settings, model, step)
        rank_group(2).save(each)

    def assert_refused(reason, stage=2, options=()):
        rank_group(1).start(settings_for(1, stage, options), model)
        message = rank_group(1).refusal_to_restore(folder)
        assert "written on 2 rank(s) and cannot be restored on 1" in message and reason in message

    assert_refused("this learner has ZeRO-0 in fp32", stage=0)
    assert_refused("this learner has ZeRO-2 in bf16", options=["bf16"])
    assert_refused("other parameters", options=["lora"])
    shard = "state/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(tmp_path / "second" / shard, folder / shard)
    assert_refused("differ in their number of updates")
    (folder / shard).unlink()
    assert_refused(shard)
    assert "no state" in rank_group(1).refusal_to_restore(tmp_path / "nothing")
