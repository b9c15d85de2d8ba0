"""Each hand-written backward pass, against autograd on the plain formula."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oarlock_learner.batching.micro_batch import collate, sequence
from oarlock_learner.model.fused import head, layers, products
from oarlock_learner.model.fused.attention import block_attention
from oarlock_learner.model.fused.gradients import accumulate_in_place
from oarlock_learner.model.loading import load_policy
from oarlock_protos.v1.common_pb2 import SamplingParams
from tests.support import oracle
from tests.support.ranks import PROBE
from tests.support.settings import make_settings

CPU = torch.device("cpu")
LENGTHS = st.lists(st.sampled_from([1, 2, 5, 5, 40]), min_size=1, max_size=4)
TREES = st.lists(st.tuples(st.integers(0, 6), LENGTHS), min_size=1, max_size=4)


@pytest.fixture(params=[False, True], ids=["MKL", "oneDNN"])
def either_library(request, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", request.param)
    monkeypatch.setattr(products, "_BLOCK_ROWS", 130)


def make_pack(prefix, trees):
    return [
        [sequence([*range(50, 50 + prefix), *[3 + t] * prompt_tokens, 9], [20 + b] * n) for b, n in enumerate(branches)]
        for t, (prompt_tokens, branches) in enumerate(trees)
    ]


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, upstream)


@given(st.sampled_from([0, 1, 35]), TREES, st.sampled_from([1, 2, 6]))
def test_block_attention_equals_a_dense_mask(prefix, trees, key_heads):
    layout = collate(make_pack(prefix, trees), CPU).layout
    owners = [index for index, node in enumerate(layout) for _ in range(node.length)]
    sees = torch.tensor([[b == a or b in layout[a].ancestors for b in owners] for a in owners]).tril()

    def dense(q, k, v):
        k, v = (x.repeat_interleave(6 // key_heads, 1) for x in (k, v))
        return ((q @ k.mT * 0.7).masked_fill(~sees, -torch.inf).softmax(-1) @ v).transpose(1, 2)

    torch.manual_seed(0)
    inputs = [torch.randn(1, len(owners), n, 8, dtype=torch.float64).transpose(1, 2) for n in (6, key_heads, key_heads)]
    found = with_gradients(lambda *qkv: block_attention(*qkv, layout, 0.7), *inputs)
    torch.testing.assert_close(found, with_gradients(dense, *inputs), atol=1e-9, rtol=1e-6)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("rows, inner, columns", [(1, 1, 1), (1, 9, 5), (9, 1, 5), (9, 5, 1), (0, 3, 2), (300, 70, 60)])
def test_products_take_any_strides(rows, inner, columns):
    def layouts(m, n):
        return [torch.randn(m, n), torch.randn(n, m).T, torch.randn(m, 2 * n)[:, ::2], torch.randn(n).expand(m, n)]

    torch.manual_seed(0)
    for a, b in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        found = [products.product(a, b), products.add_product(None, a, b)]
        found.append(products.add_product(torch.ones(rows, columns), a, b) - 1)
        torch.testing.assert_close(found, [(a.double() @ b.double()).float()] * 3, atol=1e-4, rtol=0)


@pytest.mark.parametrize("upcasts", [False, True])
def test_a_bf16_product_is_the_exact_one_rounded(monkeypatch, upcasts):
    monkeypatch.setattr(products, "UPCASTS_BF16", upcasts)
    monkeypatch.setattr(products, "_BLOCK_ROWS", 16)
    torch.manual_seed(0)
    a, b, total = (torch.randn(shape).bfloat16() for shape in ((60, 300), (300, 20), (60, 20)))
    exact = a.double() @ b.double()
    found = [products.product(a, b), products.add_product(None, a, b), products.add_product(total.clone(), a, b)]
    assert {each.dtype for each in found} == {torch.bfloat16}
    rounding = {"rtol": 2**-8, "atol": 1e-4} if upcasts else {"rtol": 2**-7, "atol": 0.1}
    torch.testing.assert_close([each.double() for each in found], [exact, exact, exact + total], **rounding)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("chunk_tokens", [1, 7, 23, 100])
@pytest.mark.parametrize("temperature", [1.0, 0.05, 1.7])
def test_the_head_equals_log_softmax_and_holds_one_chunk_of_logits(monkeypatch, temperature, chunk_tokens, in_place):
    torch.manual_seed(0)
    linear, hidden, upstream = nn.Linear(16, 50, bias=False), torch.randn(23, 16, requires_grad=True), torch.randn(23)
    targets = torch.cat([linear(hidden)[:5].argmax(-1), torch.randint(50, (18,))])
    plain = torch.distributions.Categorical(logits=hidden.double() @ linear.weight.double().T / temperature)
    expected = torch.autograd.grad(plain.log_prob(targets) @ upstream.double(), [hidden, linear.weight])

    made, softmax_parts = [], head._softmax_parts
    monkeypatch.setattr(head, "_softmax_parts", lambda h, *more: made.append(len(h)) or softmax_parts(h, *more))
    monkeypatch.setattr(head, "_CPU_PIECE_LOGITS", 150)
    fused = head.ChunkedHead(linear, None)
    fused.chunk_tokens, fused.accumulates_in_place = chunk_tokens, in_place
    for _ in range(2):
        logprobs, entropy, is_top = fused(hidden, targets, temperature, False)
        (logprobs @ upstream).backward()

    torch.testing.assert_close([logprobs, entropy], [plain.log_prob(targets).float(), plain.entropy().float()])
    assert is_top.equal(plain.logits.argmax(-1) == targets) and is_top.any()
    torch.testing.assert_close([hidden.grad / 2, linear.weight.grad / 2], list(expected), atol=2e-4, rtol=1e-4)
    assert max(made) <= chunk_tokens and sum(made) == 2 * (2 * 23 - min(23, chunk_tokens))


@pytest.mark.parametrize("shape", [(1, 9, 32), (2, 3, 4, 32)])
def test_the_norm_and_the_gate_equal_their_formulas(shape):
    torch.manual_seed(0)
    x, other, weight = (torch.randn(each, dtype=torch.float64) + 0.5 for each in (shape, shape, 32))
    torch.testing.assert_close(
        with_gradients(lambda x, w: layers._RmsNorm.apply(x, w, 0.1), x, weight),
        with_gradients(lambda x, w: w * x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt(), x, weight),
    )
    torch.testing.assert_close(
        with_gradients(layers._SwiGlu.apply, x, other), with_gradients(lambda g, u: g * g.sigmoid() * u, x, other)
    )


@pytest.mark.usefixtures("either_library")
def test_accumulating_in_place_equals_autograd():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(9, 6, padding_idx=2), nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 9))
    plain[3].weight = plain[0].weight
    accumulate_in_place(fused := copy.deepcopy(plain))
    for ids in (torch.randint(9, (2, length)) for length in (20, 30, 20)):
        for model in (plain, fused):
            model(ids).square().sum().backward()
    torch.testing.assert_close([p.grad for p in fused.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "architecture, config, fused",
    [
        ("llama", {}, {"LlamaRMSNorm", "LlamaMLP"}),
        ("llama", {"hidden_act": "gelu", "pad_token_id": 20, "mlp_bias": True}, {"LlamaRMSNorm"}),
        ("qwen3", {"tie_word_embeddings": False}, {"Qwen3RMSNorm", "Qwen3MLP"}),
        ("gemma2", {"attn_logit_softcapping": None}, set()),  # Its norm scales by 1 + weight.
        ("olmo2", {}, {"Olmo2MLP"}),  # Its norm rounds in another order.
    ],
)
def test_all_shortcuts_together_give_the_plain_log_probabilities_and_gradients(
    tiny_model, architecture, config, fused, in_place
):
    folder = tiny_model(architecture, **config)
    policy, plain = load_policy(make_settings(), str(folder), PROBE, CPU), oracle.load(folder)
    assert {type(layer).__name__ for layer in policy.modules() if "forward" in vars(layer)} - {"Linear"} == fused
    if in_place:
        accumulate_in_place(policy)
    torch.manual_seed(0)
    for ours, theirs in zip(policy.model.parameters(), plain.parameters(), strict=True):
        ours.data = theirs.data = ours.data + 0.05 * torch.randn_like(ours)  # Norms start as all ones.

    for pack in (make_pack(30, [(4, [5, 5, 9]), (0, [3, 1]), (6, [7])]), make_pack(0, [(5, [4, 4]), (0, [2])])):
        found = policy(collate(pack, CPU), SamplingParams(temperature=0.8)).logprobs
        expected = torch.cat([oracle.scores(plain, e.prompt_ids, e.completion_ids, 0.8)[0] for t in pack for e in t])
        torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
        upstream = torch.randn(len(found))
        (found @ upstream + expected @ upstream).backward()
    for (name, ours), theirs in zip(policy.model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm(), name
