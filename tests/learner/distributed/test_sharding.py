"""Under ZeRO-3 no rank holds a whole model, and the gradient is still plain PyTorch's."""

import json

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from tests.learner.engines.test_deepspeed_engine import TRAIN, assert_step_matches, flat
from tests.support import oracle
from tests.support.models import MOE
from tests.support.ranks import PROBE
from tests.support.settings import make_settings

pytestmark = pytest.mark.slow

STAGE_3 = {"ranks": 4, "zero_stage": 3, "micro_batch_tokens": 30}
DEEP = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 20, "num_attention_heads": 8}
DEEP |= {"initializer_range": 0.02, "tie_word_embeddings": False}
RUNTIME_BYTES = 25e6  # What grows with the number of modules and not with their size: hooks, closures and the like.
ADAPTER_RUNTIME_BYTES = (
    20 * 7 * 9 * 30e3
)  # An adapted matrix adds nine modules, and DeepSpeed's hooks on one take 25 kB.
TUNING = {
    "zero_optimization": {
        "reduce_bucket_size": 20_000,
        "allgather_bucket_size": 20_000,
        "overlap_comm": False,
        "reduce_scatter": False,
        "contiguous_gradients": False,
        "sub_group_size": 5_000,
        "stage3_prefetch_bucket_size": 1_000,
        "stage3_max_live_parameters": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
    },
    "steps_per_print": 1000,
}


def sizes(folder):
    """Returns the numbers in the model, and in one of its layers."""
    tensors = load_file(folder / "model.safetensors")
    return [sum(each.numel() for name, each in tensors.items() if part in name) for part in ("", ".layers.0.")]


# Each parameter's bytes in all shards: of the weights, the reference, and in full training the gradient and fp32 copy.
@pytest.mark.parametrize(
    "dtype, lora, shard_bytes",
    [
        ("bf16", None, 12),
        ("fp32", None, 12),
        ("fp32", {"rank": 1}, 8),
    ],
    ids=str,
)
@pytest.mark.long
def test_four_ranks_load_hash_and_export_within_their_shards_and_two_layers(
    rank_group, tiny_model, tmp_path, dtype, lora, shard_bytes
):
    ranks, model = rank_group(4), tiny_model(**DEEP)
    numbers, layer = sizes(model)
    sections = {"learner": STAGE_3 | {"dtype": dtype}, "kl": {"coef": 0.1}, "lora": lora}
    ranks.start(make_settings(**sections), tiny_model())  # For the imports and the kernels.
    settings = make_settings(**sections, reference={"model": str(model)})
    two_layers = 2 * layer * 4  # As the files have them, in fp32.

    peaks = ranks.peak_growth("start", settings, model)
    print(f"loading: {max(peaks) / 1e6:.0f} MB, shards {numbers * shard_bytes / 4e6:.0f} MB, {two_layers=}, {numbers=}")
    assert max(peaks) < numbers * shard_bytes / 4 + two_layers + RUNTIME_BYTES + bool(lora) * ADAPTER_RUNTIME_BYTES
    assert max(ranks.peak_growth("weights_hash")) < two_layers + RUNTIME_BYTES
    assert max(ranks.peak_growth("export_in_files_of", layer, tmp_path / "out")) < 2 * two_layers + RUNTIME_BYTES
    exported, source = (oracle.load(folder).state_dict() for folder in (tmp_path / "out", model))
    kept = torch.bfloat16 if dtype == "bf16" else torch.float32
    assert all(exported[name].equal(tensor.to(kept).float()) for name, tensor in source.items())
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 20


@pytest.mark.parametrize("reference", [{}, {"offload": True}], ids=str)
def test_with_a_sharded_reference_the_gradient_is_plain_pytorchs(rank_group, tiny_model, reference):
    settings = make_settings(learner=STAGE_3, train=TRAIN, kl={"coef": 0.5}, reference=reference)
    ranks, plain = rank_group(4), oracle.Oracle(tiny_model())
    ranks.start(settings, tiny_model())
    for step in (1, 2, 3):
        metrics = assert_step_matches(ranks, plain, step, settings)
    assert metrics["kl"] > 1e-3
    assert ranks.held_numbers()["reference"] == sizes(tiny_model())[0] / 4


def test_a_critic_stays_sharded(rank_group, tiny_model):
    deepspeed = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    rank_group(4).start(make_settings(kind="ppo", learner=STAGE_3 | {"deepspeed": deepspeed}), tiny_model())
    quarter = sizes(tiny_model())[0] / 4
    assert rank_group(4).held_numbers() == {"policy": quarter, "reference": quarter, "critic": quarter + 128 / 4}


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=str)
def test_weights_that_are_released_and_prefetched_as_a_large_models_are_can_be_exported_after_a_probe(
    rank_group, tiny_model, tmp_path, lora
):
    zero = {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 1000}
    deepspeed = {"zero_optimization": zero | {"stage3_prefetch_bucket_size": 100_000}}
    settings = make_settings(learner=STAGE_3 | {"ranks": 2, "deepspeed": deepspeed}, train=TRAIN, lora=lora)
    ranks, examples = rank_group(2), oracle.random_examples(oracle.load(tiny_model()), 1)
    ranks.start(settings, tiny_model())
    for step in (1, 2, 3):
        ranks.train(step, 0.01, settings, examples)
        logprobs = ranks.logprobs(PROBE)
    ranks.export(tmp_path / "out")
    ranks.start(make_settings(learner=STAGE_3 | {"ranks": 2}), tmp_path / "out")
    assert ranks.logprobs(PROBE) == pytest.approx(logprobs, abs=1e-3)


def test_a_learner_that_sleeps_holds_only_its_shards_after_a_probe(rank_group, tiny_model):
    rank_group(2).start(make_settings(learner=STAGE_3 | {"ranks": 2}, rollout={"take_turns": True}), tiny_model())
    rank_group(2).logprobs(PROBE)
    assert rank_group(2).held_numbers() == {"policy": sizes(tiny_model())[0] / 2}


def test_a_critic_with_an_adapter_can_be_offloaded(rank_group, tiny_model):
    learner, norms = STAGE_3 | {"ranks": 2}, []
    examples = oracle.random_examples(oracle.load(tiny_model()), 1)
    for offload in (False, True):
        settings = make_settings(kind="ppo", learner=learner, lora={"rank": 4}, critic={"offload": offload})
        rank_group(2).start(settings, tiny_model())
        norms.append([rank_group(2).train(step, 0.01, settings, examples)["critic_grad_norm"] for step in (1, 2)])
    assert norms[0] == norms[1] and min(norms[0]) > 0


def test_a_second_copy_within_each_node_follows_every_update_and_restore(rank_group, tiny_model, tmp_path):
    learner = STAGE_3 | {"shard_within_node": True, "gradient_checkpointing": True}
    settings = make_settings(learner=learner, train=TRAIN | {"mini_batch_size": 2}, kl={"coef": 0.5})
    ranks, plain = rank_group(4), oracle.Oracle(tiny_model())
    assert ranks.start_on_nodes_of(2, settings, tiny_model()) == 384 * 128 / 2
    for step in (1, 2):
        assert_step_matches(ranks, plain, step, settings)
        ranks.logprobs(PROBE)
    ranks.save(tmp_path)
    ranks.start_on_nodes_of(2, settings, tiny_model())
    ranks.restore(tmp_path)
    assert_step_matches(ranks, plain, 3, settings)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_options_change_neither_the_gradient_nor_what_a_checkpoint_restores(
    rank_group, tiny_model, tmp_path, stage
):
    learner = {"ranks": 2, "zero_stage": stage, "micro_batch_tokens": 30}
    tuned, usual = (make_settings(learner=learner | own, train=TRAIN) for own in ({"deepspeed": TUNING}, {}))
    ranks, plain = rank_group(2), oracle.Oracle(tiny_model())
    ranks.start(tuned, tiny_model())
    assert_step_matches(ranks, plain, 1, tuned)
    ranks.save(tmp_path)
    ranks.start(usual, tiny_model())
    ranks.restore(tmp_path)
    assert_step_matches(ranks, plain, 2, usual)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"gradient_clipping": 1}, "gradient_clipping, which Oarlock sets. Use train.max_grad_norm"),
        ({"zero_optimization": {"stage": 1}}, "Use learner.zero_stage"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients: the gradient would"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "may not set data_types"),
        (
            {"zero_optimization": {"overlap_com": True}},
            "overlap_com, which is not known .* zero_optimization.overlap_comm",
        ),
        ({"zero_optimization.overlap_comm": True}, "indented under"),
        ({"zero_optimization": 3}, "should be a section"),
    ],
)
def test_an_option_that_would_break_a_guarantee_is_refused_by_name(options, message):
    with pytest.raises(ValidationError, match=message):
        make_settings(learner={"deepspeed": options})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_value_that_deepspeed_refuses_is_named(rank_group, tiny_model, stage):
    learner = {"zero_stage": stage, "deepspeed": {"zero_optimization": {"reduce_bucket_size": -1}}}
    refusal = rank_group(1).refusal_to_start(make_settings(learner=learner), tiny_model())
    assert "learner.deepspeed: DeepSpeed refuses reduce_bucket_size=-1" in refusal


@pytest.mark.parametrize(
    "architecture, config, kind",
    [("qwen3_moe", MOE, "sft"), ("gpt2", {}, "sft"), ("bert", {}, "mlm"), ("llama", {"num_hidden_layers": 11}, "prm")],
)
def test_a_sharded_load_gives_the_weights_and_hash_of_a_whole_one(rank_group, tiny_model, architecture, config, kind):
    found = []
    for stage in (0, 3):
        rank_group(2).start(
            make_settings(kind=kind, learner={"ranks": 2, "zero_stage": stage}), tiny_model(architecture, **config)
        )
        found.append((*rank_group(2).hashes(), flat(rank_group(2).weights())))
    assert len({*found[0][:2], *found[1][:2]}) == 1
    assert np.array_equal(found[0][2], found[1][2])


def test_an_evaluation_at_stage_3_needs_no_optimizer(rank_group, tiny_model):
    data, examples = {"eval": "/test.jsonl"}, oracle.random_examples(oracle.load(tiny_model()), 1)
    losses = []
    for stage in (0, 3):
        learner = {"ranks": 2, "zero_stage": stage}
        rank_group(2).start(make_settings(kind="sft", data=data, train={"steps": 0}, learner=learner), tiny_model())
        losses.append(sum(group.loss for group in rank_group(2).evaluate(examples)))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_model_overrides_reach_the_policy_the_reference_and_the_export(rank_group, tiny_model, tmp_path):
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}}
    settings = make_settings(model_overrides=overrides, train=TRAIN, kl={"coef": 0.5})
    ranks, plain = rank_group(1), oracle.Oracle(tiny_model(**overrides))
    ranks.start(settings, tiny_model())
    for step in (1, 2):
        assert_step_matches(ranks, plain, step, settings)
    ranks.export(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rope_parameters"] == overrides["rope_parameters"]
    refusal = ranks.refusal_to_start(make_settings(model_overrides={"rope_thetta": 1}), tiny_model())
    assert "model_overrides: a llama's config has no rope_thetta" in refusal
