"""What a GPU would be asked to do, seen on the meta device with models of real shape."""

import types

import pytest
import torch
import torch.distributed as dist

from oarlock_learner.batching.micro_batch import sequence
from oarlock_learner.model.policy import CausalPolicy, MaskedPolicy, ScorePolicy, TokenPrmPolicy
from oarlock_learner.model.sequence_split import SequenceSplit
from oarlock_learner.training.objectives.reductions import sums_by_index
from oarlock_learner.training.per_token import PerToken
from oarlock_learner.training.updates import micro_batches
from tests.support import meta
from tests.support.meta import META, SHAPES, group, meta_policy, trace_pass
from tests.support.settings import make_settings

SMALL = "Qwen3-0.6B"
SHARED_START = [[sequence([7] * 200 + [g] * 100, [2] * 90) for _ in range(8)] for g in range(4)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_has_one_attention_call_a_layer_no_wait_and_no_copy_of_the_prompt(shape):
    policy = meta_policy(shape)
    layers = SHAPES[shape]["num_hidden_layers"]
    alone = trace_pass(policy, [group(3000, 1, 1024)])
    shared = trace_pass(policy, [group(3000, 16, 64)])
    for trace in (alone, shared):
        assert (trace.waits, trace.strays) == ([], [])
        assert trace.calls["_flash_attention_forward"] == trace.calls["_flash_attention_backward"] == layers
    assert shared.saved_bytes == pytest.approx(alone.saved_bytes, rel=1e-3)


def test_the_number_of_operations_does_not_grow_with_the_completions():
    policy = meta_policy(SMALL, num_hidden_layers=2)
    assert trace_pass(policy, [group(100, 2, 512)]).calls == trace_pass(policy, [group(100, 64, 16)]).calls


def test_an_adapter_and_checkpointing_add_no_wait_and_keep_only_each_layers_input():
    config = SHAPES["Qwen2.5-7B"]
    trace = trace_pass(meta_policy("Qwen2.5-7B", checkpointing=True, lora_rank=16), SHARED_START)
    assert (trace.waits, trace.strays) == ([], [])
    assert trace.calls["_flash_attention_forward"] == 2 * config["num_hidden_layers"]
    positions = 200 + 4 * (99 + 8 * 90)
    assert trace.saved_bytes < (config["num_hidden_layers"] + 3) * positions * config["hidden_size"] * 2


def test_the_head_never_holds_its_weights_gradient_in_fp32():
    head = meta_policy("Llama-3.1-70B", num_hidden_layers=1).head
    hidden = torch.empty(8192, 8192, dtype=torch.bfloat16, device=META, requires_grad=True)
    with meta.tracing() as trace:
        head(hidden, torch.empty(8192, dtype=torch.long, device=META), 1.0, True)[0].sum().backward()
    assert trace.peak_bytes < head.weight.numel() * 2 + 2.5e9


def test_the_trace_sees_each_kind_of_wait_and_a_stray_tensor():
    x = torch.ones(3, device=META)
    waits = [lambda: float(x.sum()), x.cpu, x.tolist, lambda: torch.ones(3).to(META), lambda: x.new_tensor([1])]
    for wait in waits:
        with meta.tracing() as trace:
            wait()
        assert len(trace.waits) == 1
    for sized_by_values in (lambda: x[x > 0], x.nonzero, lambda: x.repeat_interleave(x.long())):
        with meta.tracing(), pytest.raises(RuntimeError):
            sized_by_values()
    with meta.tracing() as trace:
        x[torch.tensor([0, 1])]
    assert trace.strays


class Trainer:
    """In DeepSpeed's place. It notes how many waits there have been as each pass begins and ends."""

    device = META
    rank = 0

    def __init__(self, policy, waits):
        self.policy = policy
        self.waits = waits
        self.before_passes = []
        self.inside_passes = 0

    def forward(self, batch, *sampling, **options):
        self.before_passes.append(len(self.waits))
        return self.policy(batch, *sampling, **options)

    def backward(self, loss):
        loss.backward()
        self.inside_passes += len(self.waits) - self.before_passes[-1]

    def update(self):
        return 1.0

    def scores(self, settings, examples, *_):
        return PerToken.computed(examples, micro_batches(self.policy, META, settings, examples), self.forward)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    monkeypatch.setattr(dist, "all_gather_object", lambda shares, own: shares.__setitem__(0, own))


def rows(kind, count):
    sides = {"dpo": ("chosen", "rejected"), "reward_model": ("chosen", "rejected")}.get(kind, ("", ""))
    examples = []
    for row in range(count):
        for side in ("desirable" if row % 2 else "undesirable", "mismatched") if kind == "kto" else sides:
            example = sequence([5] * 20 + [row] * 20, [2] * 30)
            example.MergeFrom(type(example)(group=row, side=side, advantage=1.0))
            if kind in ("reward_model", "prm", "mlm"):
                example.MergeFrom(type(example)(trained=[False] * 29 + [True], labels=[1.0], targets=[3]))
            example.known.values.extend([0.0] * 30)
            examples.append(example)
    return examples


def one_layer(kind=CausalPolicy, head="CausalLM", *arguments, **config):
    return meta.as_on_cuda(kind(meta.meta_model(SMALL, head, num_hidden_layers=1, **config), *arguments))


def encoder():
    model = meta.meta_model({"model_type": "roberta", "num_hidden_layers": 1}, "MaskedLM")
    return meta.as_on_cuda(MaskedPolicy(model), kernel="bidirectional")


def experts():
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    return meta.as_on_cuda(CausalPolicy(meta.meta_model(config)))


def classifier():
    return one_layer(ScorePolicy, "SequenceClassification", num_labels=1)


TWO_UPDATES = {"batch_size": 4, "mini_batch_size": 2, "update_epochs": 2}
# The job's sections, its policy, and in how many runs its passes come, with the host's reads between them.
JOBS = {
    "GRPO": ({}, one_layer, 1),
    "GRPO with a KL term, an entropy bonus and several updates": (
        {"kl": {"coef": 0.1}, "loss": {"entropy_coef": 0.1}, "train": TWO_UPDATES},
        one_layer,
        3,
    ),
    "GSPO with sequence importance": ({"loss": {"policy": "gspo", "importance": "sequence"}}, one_layer, 1),
    "PPO": ({"kind": "ppo", "kl": {"coef": 0.1, "in_reward": True}}, one_layer, 3),
    "a mixture of experts": ({"loss": {"moe_aux_coef": 0.1}}, experts, 1),
    "SFT": ({"kind": "sft"}, one_layer, 1),
    "DPO": ({"kind": "dpo"}, one_layer, 2),
    "KTO": ({"kind": "kto"}, one_layer, 3),
    "a reward model": ({"kind": "reward_model"}, classifier, 1),
    "a process reward model": ({"kind": "prm"}, lambda: one_layer(TokenPrmPolicy, "CausalLM", 3, 4), 1),
    "a masked model": ({"kind": "mlm"}, encoder, 1),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("job", JOBS)
def test_a_step_waits_for_the_device_neither_inside_its_passes_nor_between_them(job):
    from oarlock_learner.training.steps import reinforcement, supervised
    from oarlock_learner.training.steps.step import Models, Step

    sections, make_policy, runs = JOBS[job]
    is_rl = sections.get("kind", "grpo") in ("grpo", "ppo")
    settings = make_settings(learner={"micro_batch_tokens": 100}, **sections, **({} if is_rl else {"reward": None}))
    policy = make_policy()
    with meta.tracing() as trace:
        trainer = Trainer(policy, trace.waits)
        actor = types.SimpleNamespace(trainer=trainer, scores=trainer.scores)
        models = Models(actor, {"reference": types.SimpleNamespace(outputs=trainer.scores)}, None)
        (reinforcement if is_rl else supervised).train_step(models, Step(1, 0.1, (), settings, rows(settings.kind, 4)))
    assert (trainer.inside_passes, trace.strays, trainer.before_passes[0]) == (0, [], 0)
    assert len(set(trainer.before_passes)) == runs <= len(trainer.before_passes) / 2


def test_a_pass_that_ranks_share_has_no_wait(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist, "new_subgroups", lambda size: (None, None))
    for collective in ("all_to_all_single", "all_reduce"):
        monkeypatch.setattr(dist, collective, lambda *_, **__: None)
    policy = one_layer()
    policy.split = SequenceSplit(8)
    trace = trace_pass(policy, SHARED_START)
    assert (trace.waits, trace.strays, trace.calls["_flash_attention_forward"]) == ([], [], 1)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("kernel, others, passes", [("varlen", True, 2), ("sdpa", False, 10), ("varlen", False, 10)])
def test_a_shared_start_takes_room_once_where_every_ranks_kernel_holds_it_once(monkeypatch, kernel, others, passes):
    monkeypatch.setattr(dist, "all_gather_object", lambda shares, own: shares.__setitem__(0, [*own, others]))
    examples = [sequence([99] * 90 + [row], [1] * 10) for row in range(20)]
    policy = meta_policy(SMALL, kernel=kernel, num_hidden_layers=1)
    with meta.tracing() as trace:
        planned = micro_batches(policy, META, make_settings(learner={"micro_batch_tokens": 200}), examples)
    assert len(planned) == passes and trace.live_bytes == 0
    assert max(len(each().input_ids) for each in planned) <= 200


def test_the_devices_way_of_summing_sequences_keeps_them_apart():
    values = torch.tensor([1.0, 2.0, torch.nan, 4.0, 5.0, 6.0], requires_grad=True)
    sums = sums_by_index(values, torch.tensor([2, 1, 3]))
    sums.backward(torch.tensor([7.0, 8.0, 9.0]))
    torch.testing.assert_close(sums, torch.tensor([3.0, torch.nan, 15.0]), equal_nan=True)
    assert values.grad.tolist() == [7, 7, 8, 9, 9, 9]
