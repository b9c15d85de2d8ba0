"""The head that GPUs use, and CPUs in bf16 or with an entropy bonus, a bias or a cap, against autograd in fp64."""

import types

import pytest
import torch
from torch import nn
from transformers import AutoModelForMaskedLM

from oarlock_learner.batching.micro_batch import sequence
from oarlock_learner.model.fused.compiled import relative_error
from oarlock_learner.model.fused.head import ChunkedHead
from oarlock_learner.model.policy import MaskedPolicy


def make_head(tokens, vocabulary, chunk_tokens, dtype, bias=False, **config):
    torch.manual_seed(0)
    head = ChunkedHead(nn.Linear(16, vocabulary, bias=bias, dtype=dtype), types.SimpleNamespace(**config))
    head.chunk_tokens = chunk_tokens
    return head, torch.randn(tokens, 16, dtype=dtype, requires_grad=True), torch.randint(vocabulary, (tokens,))


def plain(head, hidden, temperature, logit_scale=1, final_logit_softcapping=None):
    """Returns the distribution, and the fp64 leaves that it is made from."""
    leaves = [each.detach().double().requires_grad_() for each in (hidden, *head.parameters())]
    logits = nn.functional.linear(*leaves) * logit_scale
    if final_logit_softcapping:
        logits = (logits / final_logit_softcapping).tanh() * final_logit_softcapping
    return torch.distributions.Categorical(logits=logits / temperature), leaves


@pytest.mark.parametrize("chunk_tokens", [1, 9, 100])
@pytest.mark.parametrize(
    "train_entropy, bias, config",
    [
        (True, False, {}),
        (False, True, {"logit_scale": 3.0}),
        (False, False, {"final_logit_softcapping": 0.8}),
        (True, True, {"final_logit_softcapping": 2.0, "logit_scale": 4.0}),
    ],
)
def test_values_and_gradients_equal_the_plain_softmax(chunk_tokens, train_entropy, bias, config):
    head, hidden, targets = make_head(23, 700, chunk_tokens, torch.float32, bias, **config)
    distribution, leaves = plain(head, hidden, 0.7, **config)
    targets[:5] = distribution.logits.argmax(-1)[:5]
    upstream = torch.randn(2, 23)
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])
    (expected * upstream)[: 1 + train_entropy].sum().backward()

    logprobs, entropy, is_top = head(hidden, targets, 0.7, train_entropy)
    (logprobs @ upstream[0] + entropy @ upstream[1]).backward()

    torch.testing.assert_close(torch.stack([logprobs, entropy]), expected.float())
    assert is_top.equal(distribution.logits.argmax(-1) == targets) and entropy.requires_grad == train_entropy
    for ours, theirs in zip((hidden, *head.parameters()), leaves, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


@pytest.mark.parametrize("train_entropy, bias", [(False, False), (True, False), (False, True)])
def test_in_bf16_the_gradient_over_512_chunks_is_as_exact_as_over_one(train_entropy, bias):
    head, hidden, targets = make_head(4096, 600, 8, torch.bfloat16, bias)
    distribution, leaves = plain(head, hidden, 1.0)
    distribution.log_prob(targets).mean().backward()

    head(hidden, targets, 1.0, train_entropy)[0].mean().backward()

    for ours, theirs in zip((hidden, *head.parameters()), leaves, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.005


def test_a_frozen_head_gives_only_the_hidden_states_gradient():
    head, hidden, targets = make_head(40, 90, 7, torch.bfloat16, bias=True)
    distribution, leaves = plain(head, hidden, 1.0)
    distribution.log_prob(targets).sum().backward()
    head.requires_grad_(False)(hidden, targets, 1.0, False)[0].sum().backward()
    assert relative_error(hidden.grad, leaves[0].grad) < 0.005 and head.weight.grad is None


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_masked_model_holds_one_chunk_of_logits_and_gets_the_plain_gradient(tiny_model, monkeypatch, architecture):
    policy = MaskedPolicy(AutoModelForMaskedLM.from_pretrained(tiny_model(architecture)))
    batch = policy.collate([[sequence([5], list(range(6, 46)))]], torch.device("cpu"))
    monkeypatch.setattr("oarlock_learner.model.fused.head.CHUNK_LOGITS", 384 * 8)

    def run():
        policy.zero_grad()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
            scores = policy(batch)
        scores.logprobs.sum().backward()
        return (*scores[:3], *(each.grad for each in policy.parameters())), (40, 384) in saved

    expected, held_all = run()
    policy.plain(torch.tensor([5, 6, 7]))
    found, holds_all = run()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert held_all and not holds_all
