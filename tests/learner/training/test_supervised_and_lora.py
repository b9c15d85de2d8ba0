"""SFT, LoRA and QLoRA on the real learner, against transformers and PEFT."""

import random

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from oarlock_common.errors import InputError
from oarlock_learner.convert import convert
from oarlock_protos.v1.learner_pb2 import Example
from tests.learner.engines.test_deepspeed_engine import LR, TRAIN, flat, name, oracle_weights, relative_error
from tests.support import oracle
from tests.support.models import MOE
from tests.support.ranks import PROBE
from tests.support.settings import make_settings

pytestmark = pytest.mark.slow

LORA, QLORA = {"rank": 4, "alpha": 16}, {"rank": 4, "alpha": 16, "quantize": "nf4"}


def batch(seed):
    """Rows with 1, 3, 20 and about 40 trained tokens, the last with gaps. Both as Examples and as a preview."""
    rng, examples, preview = random.Random(seed), [], []
    for group, length in enumerate((1, 3, 20, 60)):
        prompt, completion = ([rng.randrange(3, 300) for _ in range(n)] for n in (5, length))
        mask = [index % 3 != 1 for index in range(length)] if length == 60 else []
        examples.append(Example(group=group, prompt_ids=prompt, completion_ids=completion, trained=mask))
        preview.append({"input_ids": prompt + completion, "trained": [False] * 5 + (mask or [True] * length)})
    return examples, preview


def plain_optimizer(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=LR, eps=TRAIN["eps"], weight_decay=TRAIN["weight_decay"])


@torch.no_grad()
def probe_logprobs(model):
    return oracle.scores(model, PROBE[:1], PROBE[1:])[0].tolist()


@pytest.mark.parametrize(
    "learner",
    [
        {"ranks": 1},
        {"ranks": 1, "packing": False},
        {"ranks": 1, "attention": "eager", "zero_stage": 0},
        {"ranks": 2, "micro_batch_tokens": 1},
        {"ranks": 2, "zero_stage": 3, "micro_batch_tokens": 30, "gradient_checkpointing": True},
    ],
    ids=name,
)
def test_sft_matches_transformers_packed_or_not(rank_group, tiny_model, learner):
    settings, ranks = make_settings(kind="sft", learner=learner, train=TRAIN), rank_group(learner["ranks"])
    ranks.start(settings, tiny_model())
    plain = oracle.Oracle(tiny_model())
    optimizer = plain_optimizer(plain.model)
    for step in (1, 2):
        examples, preview = batch(step)
        before, loss = oracle_weights(plain), oracle.supervised_loss(plain.model, preview)
        groups = ranks.evaluate(examples)
        assert sorted((group.group, group.tokens) for group in groups) == [(0, 1), (1, 3), (2, 20), (3, 40)]
        assert sum(group.loss for group in groups) / 64 == pytest.approx(loss.item(), abs=1e-5)
        assert ranks.train(step, LR, settings, examples)["loss"] == pytest.approx(loss.item(), abs=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert relative_error(flat(ranks.weights()), oracle_weights(plain), before) < 3e-4


@pytest.mark.parametrize("stage", [2, 3])
def test_the_moe_loss_is_the_architectures_own_and_reaches_the_update(rank_group, tiny_model, tmp_path, stage):
    model, (examples, preview) = tiny_model("qwen3_moe", **MOE), batch(1)
    settings = make_settings(
        kind="sft", learner={"ranks": 2, "zero_stage": stage}, train=TRAIN, loss={"moe_aux_coef": 2}
    )
    rank_group(2).start(settings, model)
    metrics = rank_group(2).train(1, LR, settings, examples[2:3])
    rank_group(2).export(tmp_path / "model")

    plain = oracle.Oracle(model)
    before = oracle_weights(plain)
    balance = plain.model(torch.tensor([preview[2]["input_ids"][:-1]]), output_router_logits=True).aux_loss
    loss = oracle.supervised_loss(plain.model, preview[2:3]) + 2 * balance
    loss.backward()
    plain_optimizer(plain.model).step()
    assert (metrics["loss"], metrics["moe_aux_loss"]) == pytest.approx((loss.item(), balance.item()), abs=1e-5)
    assert relative_error(oracle_weights(oracle.Oracle(tmp_path / "model")), oracle_weights(plain), before) < 3e-4


def peft_model(base, adapter, lora):
    """The base as PEFT's users would load it, with the exported adapter on it."""
    options = {}
    if "quantize" in lora:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


@pytest.mark.parametrize(
    "lora, learner",
    [
        *((LORA, {"zero_stage": stage, "gradient_checkpointing": True}) for stage in (0, 1, 2, 3)),
        *((QLORA, {"zero_stage": stage}) for stage in (0, 2)),
    ],
    ids=name,
)
def test_grpo_on_an_adapter_matches_peft_with_the_base_as_reference(rank_group, tiny_model, tmp_path, lora, learner):
    learner = learner | {"ranks": 2, "micro_batch_tokens": 40}
    settings, ranks = make_settings(lora=lora, learner=learner, train=TRAIN, kl={"coef": 0.5}), rank_group(2)
    ranks.start(settings, tiny_model())
    ranks.export(tmp_path / "start")
    plain = oracle.Oracle(tmp_path / "start")  # Its reference is the base, quantized if need be.
    plain.model = peft_model(tiny_model(), tmp_path / "start" / "adapter", lora)
    plain.optimizer = plain_optimizer(plain.model)

    def adapter():
        return flat({k: v.detach().numpy() for k, v in plain.model.named_parameters() if v.requires_grad})

    for step in (1, 2, 3):
        examples, before = oracle.random_examples(plain.model, step), adapter()
        metrics, expected = ranks.train(step, LR, settings, examples), plain.step(settings, LR, [examples])
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(expected, rel=1e-3)
        assert relative_error(flat(ranks.weights()), adapter(), before) < 1e-3
    assert metrics["kl"] > 1e-3
    assert all(".lora_" in key for key in ranks.weights())  # Nothing else is pushed.
    assert ranks.count_passes(4, LR, settings, examples)[1] is False  # No second model was loaded.


@pytest.mark.parametrize("lora", [None, LORA, QLORA], ids=["full", "lora", "qlora"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "qwen3_moe"])
def test_each_export_gives_the_learners_numbers(rank_group, tiny_model, tmp_path, architecture, lora):
    model = tiny_model(architecture, **(MOE if "moe" in architecture else {}))
    settings, ranks = make_settings(kind="sft", lora=lora), rank_group(1)
    ranks.start(settings, model)
    start = ranks.logprobs(PROBE)
    for step in (1, 2):
        ranks.train(step, 0.01, settings, batch(step)[0])
    ranks.export(tmp_path / "model")

    trained = ranks.logprobs(PROBE)
    assert trained != pytest.approx(start, abs=0.05)
    merged = oracle.load(tmp_path / "model")
    assert probe_logprobs(merged) == pytest.approx(trained, abs=1e-4)
    if lora:
        assert probe_logprobs(peft_model(model, tmp_path / "model" / "adapter", lora)) == pytest.approx(
            trained, abs=1e-4
        )


@pytest.mark.parametrize(
    "lora, learner",
    [
        *((None, {"zero_stage": stage}) for stage in (0, 1, 2, 3)),
        *((None, {"zero_stage": stage, "dtype": "bf16"}) for stage in (1, 3)),
        *((LORA | {"dropout": 0.3}, {"zero_stage": stage}) for stage in (0, 2, 3)),
        (LORA, {"zero_stage": 3, "dtype": "bf16"}),
        (QLORA, {"zero_stage": 2}),
        (QLORA, {"zero_stage": 2, "dtype": "bf16", "offload_optimizer": True}),
    ],
    ids=lambda value: name(value or {}),
)
def test_any_checkpoint_resumes_bit_for_bit_and_converts_to_the_live_export(
    rank_group, tiny_model, tmp_path, lora, learner
):
    settings, ranks = make_settings(kind="sft", lora=lora, learner=learner | {"ranks": 2}), rank_group(2)
    ranks.start(settings, tiny_model())
    ranks.train(1, 0.01, settings, batch(1)[0])
    ranks.seal(tmp_path / "checkpoint", settings, tiny_model())
    ranks.export(tmp_path / "live")
    ranks.train(2, 0.01, settings, batch(2)[0])
    unbroken = flat(ranks.weights())

    ranks.start(settings, tiny_model())
    ranks.restore(tmp_path / "checkpoint")
    ranks.train(2, 0.01, settings, batch(2)[0])
    assert np.array_equal(flat(ranks.weights()), unbroken)

    convert(tmp_path / "checkpoint", tmp_path / "converted")
    live, converted = (oracle_weights(oracle.Oracle(tmp_path / folder)) for folder in ("live", "converted"))
    assert np.allclose(live, converted, atol=1e-7, rtol=0)
    if lora:
        with pytest.raises(InputError, match="does not hold the weights that the adapter was trained on"):
            convert(tmp_path / "checkpoint", tmp_path / "wrong", str(tmp_path / "live"))


@pytest.mark.parametrize("lr, dtype", [(1e-5, torch.float32), (1e-2, torch.bfloat16)])
def test_a_small_adapter_is_not_rounded_away_in_a_bf16_export(rank_group, tiny_model, tmp_path, lr, dtype):
    settings = make_settings(kind="sft", lora=LORA, learner={"dtype": "bf16"})
    rank_group(1).start(settings, tiny_model())
    rank_group(1).export(tmp_path / "start")
    rank_group(1).train(1, lr, settings, batch(1)[0])
    rank_group(1).export(tmp_path / "end")
    exact = peft_model(tmp_path / "start", tmp_path / "end" / "adapter", LORA).merge_and_unload()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    start, expected, found = (
        model.model.layers[0].mlp.up_proj.weight.detach().float().numpy()
        for model in (oracle.load(tmp_path / "start"), exact, exported)
    )
    assert exported.dtype == dtype and relative_error(found, expected, start) < 0.1
