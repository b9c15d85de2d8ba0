"""Real vLLM in bf16 is caught whenever it does not hold what a sync brought, at changes that no probe could see."""

import functools

import grpc
import pytest
import torch

from oarlock_learner.service.probe import lengthened
from oarlock_protos.v1.rollout_pb2 import SleepRequest
from tests.support.models import MOE
from tests.support.processes import Processes
from tests.support.syncs import TEXT, PlainLearner, SyncedReplica

pytestmark = pytest.mark.slow

LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def replica(tmp_path_factory, tiny_model):
    """With vLLM's own adapters on, it takes whole weights as well."""
    with Processes() as processes:
        rollout = {"max_sequences": 24, "vllm": {"stream_interval": 16}}
        yield SyncedReplica(processes, tmp_path_factory.mktemp("held"), tiny_model(), rollout, lora={"rank": 4})


@pytest.fixture
def learner(replica, tiny_model):
    """One small step ahead of the replica."""
    learner = PlainLearner(tiny_model())
    replica.sync(learner)
    learner.step()
    return learner


@pytest.fixture
def sync_adapter(replica, tiny_model):
    """Returns a function that syncs an adapter, which is one small step ahead of the replica's."""
    base, learner = replica.sync(PlainLearner(tiny_model())), PlainLearner(tiny_model(), adapted=True)
    sync = functools.partial(replica.sync, learner, base_hash=base.version.hash)
    sync()
    learner.step()
    sync.tensors = learner.tensors
    return sync


def assert_rejected(replica, sync, fault):
    with pytest.raises(grpc.RpcError) as caught:
        sync()
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND and fault in caught.value.details()
    with pytest.raises(grpc.RpcError, match="no verified weights"):
        replica.generate().result()


def test_the_replica_reports_its_capacity(replica):
    token_bytes = 2 * 2 * 64 * 2  # Keys and values, layers, their width, bf16.
    assert replica.loaded.max_sequences == 24
    assert replica.loaded.cache_tokens == pytest.approx((256 << 20) / token_bytes, rel=0.01)


@pytest.mark.parametrize("nccl", [False, True])
def test_a_sound_sync_passes_and_a_completion_names_it(replica, learner, nccl):
    verification = replica.sync(learner, nccl=nccl, probe=lengthened(TEXT, 511))
    assert verification.compared > len(learner.tensors())  # The tied head is read too.
    assert 0 < verification.gap < 0.05 and 0 < verification.long_gap < 0.05
    assert list(replica.generate().result().verifications) == [verification]


@pytest.mark.parametrize(
    "fault, nccl, named",
    [
        ("load nothing", False, "model.embed_tokens.weight differs from the learner's"),
        (f"zero {LAYER}.self_attn.o_proj", False, f"{LAYER}.self_attn.o_proj.weight differs"),
        (f"nudge {LAYER}.input_layernorm.weight", False, f"{LAYER}.input_layernorm.weight differs"),
        ("load nothing", True, "no tensor has reached"),
        (f"zero {LAYER}.mlp.gate_up_proj", True, f"{LAYER}.mlp.up_proj.weight differs"),
    ],
)
def test_a_faulty_sync_is_rejected_by_the_tensors_name(replica, learner, fault, nccl, named):
    assert_rejected(replica, lambda: replica.sync(learner, fault, nccl=nccl), named)


@pytest.mark.parametrize(
    "missing, named",
    [("mlp.down_proj", "mlp.down_proj.weight was not loaded"), ("self_attn.k_proj", "qkv_proj.weight was only partly")],
)
def test_a_parameter_that_the_sync_lacks_is_named(replica, learner, missing, named):
    tensors = learner.tensors()
    del tensors[f"{LAYER}.{missing}.weight"]
    assert_rejected(replica, lambda: replica.sync(learner, tensors=tensors), named)


def test_a_tensor_that_vllm_passes_over_is_named(replica, learner):
    tensors = learner.tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]  # As from a learner whose head is not tied.
    tensors["model.norm.bias"] = torch.ones(128, dtype=torch.bfloat16)
    assert_rejected(
        replica,
        lambda: replica.sync(learner, tensors=tensors),
        "model.embed_tokens.weight; vLLM ignored model.norm.bias",
    )


def test_weights_that_change_during_sleep_are_not_sampled_from(replica, learner):
    replica.sync(learner)
    replica.stub.Sleep(SleepRequest(job_id="j"))
    assert replica.generate().result().completions
    replica.stub.Sleep(SleepRequest(job_id="j"))
    replica.faults.at("wake", "nudge model.norm.weight")
    assert_rejected(replica, lambda: replica.generate().result(), "After sleeping, it no longer holds")


def test_a_sound_adapter_passes(sync_adapter):
    assert [sync_adapter().gap < 0.05 for _ in range(4)] == [True] * 4


@pytest.mark.parametrize(
    "fault, named",
    [
        ("load nothing", "layers.0.self_attn.q_proj.lora_A.weight differs"),
        ("send no adapter", "does not apply it"),
        (f"unadapt {LAYER}.self_attn.qkv_proj", f"{LAYER}.self_attn.v_proj.lora_B.weight differs"),
        (f"zero {LAYER}.mlp.down_proj", f"{LAYER}.mlp.down_proj.weight differs"),
    ],
)
def test_a_faulty_adapter_is_rejected_by_name(replica, sync_adapter, fault, named):
    assert_rejected(replica, lambda: sync_adapter(fault), named)


def test_a_kind_of_layer_that_skips_its_adapter_is_named(replica, sync_adapter):
    assert_rejected(replica, lambda: [sync_adapter("bypass o_proj") for _ in range(4)], "not apply it in o_proj.")


def test_an_adapter_under_names_that_vllm_does_not_know_is_named(replica, sync_adapter):
    tensors = {name.replace("layers.1", "decoder.1"): each for name, each in sync_adapter.tensors().items()}
    assert_rejected(replica, lambda: sync_adapter(tensors=tensors), "ignored base_model.model.model.decoder.1.")


def test_a_sync_loses_none_of_the_tokens_that_vllm_holds_back(replica, learner, tiny_model):
    before = PlainLearner(tiny_model())
    learner.step(lr=0.03)
    cuts = []
    for attempt in range(3):
        old = replica.sync(before).version.step
        under_way = replica.faults.at("tokens", "note", count=17)
        pending = replica.generate(tokens=480, seeds=range(16 * attempt, 16 * attempt + 16))
        under_way.wait()
        replica.sync(learner)
        for completion in pending.result().completions:
            cut, token_ids = list(completion.versions).count(old), [*TEXT, *completion.token_ids]
            expected = (
                before.logprobs(token_ids)[len(TEXT) - 1 :][:cut] + learner.logprobs(token_ids)[len(TEXT) - 1 + cut :]
            )
            assert (torch.tensor(expected) - torch.tensor(completion.logprobs)).abs().max() < 0.3
            cuts += [cut] if 0 < cut < len(completion.token_ids) else []
        if any(cut % 16 != 1 for cut in cuts):
            break
    assert any(cut % 16 != 1 for cut in cuts)  # Deliveries come at tokens 1, 17, 33 and so on.


@pytest.mark.long
@pytest.mark.parametrize(
    "architecture, config, adapted, workers",
    [
        ("llama", {"tie_word_embeddings": False, "vocab_size": 370}, False, 2),
        ("qwen2", {}, True, 2),
        ("qwen3", {}, False, 1),
        ("gpt2", {}, False, 1),
        ("gpt2", {}, True, 1),
        ("gemma3_text", {}, False, 1),
        ("phi3", {}, True, 1),
        ("qwen3_moe", MOE, False, 1),
        ("qwen3_moe", MOE, True, 1),
    ],
)
def test_other_architectures_and_layouts(processes, tmp_path, tiny_model, architecture, config, adapted, workers):
    model = tiny_model(architecture, **config)
    lora = {"rank": 4} if adapted else None
    replica = SyncedReplica(processes, tmp_path, model, {"tensor_parallel_size": workers}, lora=lora)
    learner = PlainLearner(model, adapted)
    for lr in (0, 1e-6, 1e-2):
        learner.step(lr)
        verification = replica.sync(learner, probe=lengthened(TEXT, 511))
        print(f"{architecture}: gaps of {verification.gap:.3f} and {verification.long_gap:.3f}")
        assert verification.compared >= len(learner.tensors()) / 3 and verification.gap < 0.08
    learner.step(1e-4 if adapted else 1e-6)  # A merge in bf16 loses less than that.
    assert_rejected(replica, lambda: replica.sync(learner, "load nothing"), "differs from the learner's")
    assert replica.sync(learner).compared
