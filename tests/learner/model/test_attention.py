"""F5: no kernel lets one packed sequence see another."""

import itertools
import sys
import types

import pytest
import torch

from oarlock_common.errors import InputError
from oarlock_learner.batching.micro_batch import collate, sequence
from oarlock_learner.model import attention
from oarlock_learner.model.loading import load_policy
from tests.support import oracle
from tests.support.ranks import PROBE
from tests.support.settings import make_settings

CPU = torch.device("cpu")


def varlen_stand_in(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
    """What flash-attn documents for this call. The real kernel needs a GPU."""
    assert causal and cu_seqlens_q.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    rows = []
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
        for row in range(q0, q1):
            seen = slice(k0, k1 - (q1 - 1 - row))
            weights = (torch.einsum("hd,khd->hk", q[row], k[seen]) * softmax_scale).softmax(-1)
            rows.append(torch.einsum("hk,khd->hd", weights, v[seen]))
    return torch.stack(rows)


@pytest.mark.parametrize("kernel", ["eager", "sdpa", "flash"])
def test_a_sequence_scores_the_same_alone_and_after_any_other(tiny_model, monkeypatch, kernel):
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=varlen_stand_in))
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    model = tiny_model(num_attention_heads=4, num_key_value_heads=2)
    policy = load_policy(make_settings(), str(model), PROBE, CPU)
    assert (policy.packs, policy.attention) == (True, kernel)

    b = sequence([7, 8, 9], [10, 11, 12, 13])
    expected = oracle.scores(oracle.load(model), b.prompt_ids, b.completion_ids)[0]
    packs = [[[b]], [[sequence([20], [21] * 9)], [b]], [[sequence([30, 31], [32])], [sequence([7, 8, 9], [5, 6]), b]]]
    packs += [[[sequence([7, 30, 31], [32])], [sequence([7, 8, 9], [5, 6]), b]], [[sequence([7, 8, 40], [41])], [b]]]
    for pack in packs:
        torch.testing.assert_close(policy(collate(pack, CPU)).logprobs[-4:], expected, atol=1e-5, rtol=0)


def test_flash_attention_is_never_required():
    assert attention.choose_kernel("auto", CPU, torch.float32) == "sdpa"
    with pytest.raises(InputError, match="needs CUDA and bf16"):
        attention.choose_kernel("flash", CPU, torch.float32)
