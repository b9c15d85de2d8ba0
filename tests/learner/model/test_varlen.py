"""The one-call attention of GPUs, on a stand-in for its kernel, and the check that guards every kernel at start-up."""

import itertools
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_common.errors import InputError
from oarlock_learner.batching.micro_batch import Node, collate
from oarlock_learner.model import attention, attention_check
from oarlock_learner.model.attention_check import LIMITS, HeadShape, dense_attention, kernel_error
from oarlock_learner.model.fused import varlen
from oarlock_learner.model.loading import load_policy
from tests.learner.model.test_fused import TREES, make_pack, with_gradients
from tests.support import flash_kernel, oracle
from tests.support.ranks import PROBE
from tests.support.settings import make_settings

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
SMALL_HEADS = HeadShape(2, 1, 32, 32)


@pytest.fixture(scope="module", autouse=True)
def _stand_in():
    with pytest.MonkeyPatch.context() as patch:
        flash_kernel.install(patch)
        yield


@settings(max_examples=40)
@given(st.sampled_from([0, 1, 35]), TREES, st.sampled_from([1, 2, 6]))
def test_values_and_gradients_equal_those_of_each_sequence_alone(prefix, trees, key_heads):
    layout = collate(make_pack(prefix, trees), CPU).layout
    edges = [0, *itertools.accumulate(node.length for node in layout)]

    def one_by_one(*qkv):
        outputs = []
        for index, node in enumerate(layout):
            path = [position for each in (*node.ancestors, index) for position in range(edges[each], edges[each + 1])]
            whole = torch.nn.functional.scaled_dot_product_attention(
                *(each[:, :, path] for each in qkv), is_causal=True, scale=0.7, enable_gqa=True
            )
            outputs.append(whole[:, :, -node.length :])
        return torch.cat(outputs, 2).transpose(1, 2)

    torch.manual_seed(0)
    inputs = [torch.randn(1, n, edges[-1], 8, dtype=torch.float64) for n in (6, key_heads, key_heads)]
    expected = with_gradients(one_by_one, *inputs)
    torch.testing.assert_close(
        with_gradients(lambda *qkv: varlen.varlen_attention(*qkv, layout, 0.7), *inputs), expected
    )
    torch.testing.assert_close(with_gradients(lambda *qkv: dense_attention(qkv, layout, 0.7), *inputs), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_gets_the_plain_gradient_from_one_set_of_indices_a_pass(tiny_model, monkeypatch, checkpointing):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_, **__: "varlen")
    folder = tiny_model(num_attention_heads=4, num_key_value_heads=2)
    policy = load_policy(make_settings(), str(folder), PROBE, CPU).train()
    plain = oracle.load(folder)
    assert (policy.packs, policy.attention) == (True, "varlen")
    if checkpointing:
        policy.model.gradient_checkpointing_enable({"use_reentrant": False})
    varlen.segments_of.cache_clear()

    for pack in (make_pack(30, [(4, [5, 5, 9]), (0, [3, 1]), (6, [7])]), make_pack(0, [(5, [4]), (1, [2])])):
        found = policy(collate(pack, CPU)).logprobs
        expected = torch.cat([oracle.scores(plain, e.prompt_ids, e.completion_ids)[0] for tree in pack for e in tree])
        torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
        (found.sum() + expected.sum()).backward()

    assert varlen.segments_of.cache_info().misses == 2
    for (name, ours), theirs in zip(policy.model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kernel", [attention.KERNELS["varlen"], attention.sdpa_by_node, attention.KERNELS["eager"]])
def test_sound_kernels_pass_the_check_with_room_to_spare(kernel, dtype):
    assert kernel_error(kernel, CPU, dtype, SMALL_HEADS) < LIMITS[dtype] / 2


def with_options(function, **changes):
    return lambda *arguments, **options: function(*arguments, **options | changes)


def with_longest_keys(function, place):
    """As a kernel would be that works out the longest keys for itself, and so cuts the window short."""

    def changed(*arguments, **options):
        *_, key_edges, _, _ = arguments[: place + 1]
        return function(*arguments[:place], int(key_edges.diff().max()), *arguments[place + 1 :], **options)

    return changed


FAULTS = {
    "it sees one key ahead": ("_forward", with_options(flash_kernel.forward, window_size_left=1)),
    "it ignores the window": ("_forward", with_options(flash_kernel.forward, window_size_left=-1)),
    "it cuts the window short": ("_forward", with_longest_keys(flash_kernel.forward, 6)),
    "its backward pass ignores the window": ("_backward", with_options(flash_kernel.backward, window_size_left=-1)),
    "its backward pass cuts the window short": ("_backward", with_longest_keys(flash_kernel.backward, 9)),
    "it gives NaN": ("_backward", with_options(flash_kernel.backward, scale=torch.nan)),
}


@pytest.fixture
def gpu(monkeypatch):
    """Lets `choose_kernel` take the CPU for an H100 without flash-attn."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr(
        attention, "kernel_error", lambda kernel, _, dtype, shape: kernel_error(kernel, CPU, dtype, SMALL_HEADS)
    )
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("wanted, chosen", [("auto", "varlen"), ("flash", "varlen"), ("sdpa",) * 2, ("eager",) * 2])
def test_a_gpu_needs_no_other_package_and_never_uses_cudnn(wanted, chosen):
    assert attention.choose_kernel(wanted, CUDA, torch.bfloat16) == chosen
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_passed_over_with_the_reason(monkeypatch, caplog, fault):
    monkeypatch.setattr(varlen, *FAULTS[fault])
    assert attention.choose_kernel("auto", CUDA, torch.bfloat16) == "sdpa"
    assert "varlen: it is off from plain attention" in caplog.text


@pytest.mark.usefixtures("gpu")
def test_a_kernel_that_raises_is_passed_over_or_refused_if_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(varlen, "_forward", torch.ops.aten._flash_attention_forward.default)  # It has no CPU code.
    assert attention.choose_kernel("auto", CUDA, torch.bfloat16) == "sdpa"
    assert "varlen: it fails" in caplog.text
    with pytest.raises(InputError, match=r"flash-attn cannot be imported.*varlen: it fails"):
        attention.choose_kernel("flash", CUDA, torch.bfloat16)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "device, dtype, capability, config, reason",
    [
        (CUDA, torch.float32, (9, 0), None, "needs CUDA and bf16"),
        (torch.device("xpu"), torch.bfloat16, None, None, "needs CUDA and bf16"),
        (CUDA, torch.bfloat16, (7, 5), None, "needs an Ampere GPU"),
        (CUDA, torch.bfloat16, (9, 0), transformers.LlamaConfig(head_dim=100), "keys of size 100"),
        (CUDA, torch.bfloat16, (9, 0), transformers.LlamaConfig(head_dim=512), "keys of size 512"),
        (CUDA, torch.bfloat16, (9, 0), transformers.DeepseekV3Config(), "keys of size 192 and values of size 128"),
    ],
)
def test_sdpa_is_used_where_flash_attention_cannot_run(monkeypatch, caplog, device, dtype, capability, config, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert attention.choose_kernel("auto", device, dtype, config) == "sdpa"
    assert reason in caplog.text


def test_a_layer_with_heads_that_the_kernel_refuses_goes_to_sdpa(monkeypatch):
    monkeypatch.setattr(varlen, "_forward", None)
    layouts = attention_check.LAYOUTS[1:]
    assert kernel_error(attention.KERNELS["varlen"], CPU, torch.float32, HeadShape(2, 1, 24, 16), layouts) < 1e-4


def test_sdpa_allocates_no_mask_on_the_host():
    """torch's own lower-right mask would ask for 8 TB here."""
    pack = [torch.empty(1, 1, 2**21, 8, device="meta")] * 3
    assert attention.sdpa_by_node(pack, [Node(2**20), Node(2**20, (0,))], 1.0).shape == (1, 2**21, 1, 8)
