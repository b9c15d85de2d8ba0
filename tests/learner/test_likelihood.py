"""Batched likelihoods against one forward pass for each token."""

import pytest
import torch
from transformers import AutoTokenizer

from oarlock_learner.likelihood import Likelihood
from tests.support import kinds

LONG = "A boat with rowers covers 12 miles. " * 4
TEXTS = ["What is the sum?", "", "7", "   ", "今天天气很好", "a <mask> </s> b", "7", LONG]


def one_at_a_time(model, tokenizer, text, width=10**9):
    body, total = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), 0
    for place, token in enumerate(body):
        start = max(0, min(place - width // 2, len(body) - width))
        ids = [tokenizer.bos_token_id, *body[start : start + width], tokenizer.eos_token_id]
        ids[1 + place - start] = tokenizer.mask_token_id
        total += model(torch.tensor([ids])).logits[0, 1 + place - start].log_softmax(-1)[token].item()
    return total, len(body)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "albert", "deberta-v2"])
def test_pseudo_log_likelihood(tiny_model, architecture):
    folder = tiny_model(architecture)
    model, tokenizer = kinds.load(folder, "MaskedLM"), AutoTokenizer.from_pretrained(folder)
    found = Likelihood(str(folder), context=24, batch_tokens=100)(TEXTS)
    expected = [one_at_a_time(model, tokenizer, text, 22) if text.strip() else (0, 0) for text in TEXTS]
    assert found[2][1] == 1 and found[-1][1] > 24
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=1e-3, rtol=0)


def test_plain_likelihood_scores_every_token_once(tiny_model):
    model, tokenizer = kinds.load(tiny_model()), AutoTokenizer.from_pretrained(tiny_model())
    for text, (total, count) in zip(TEXTS, Likelihood(str(tiny_model()), context=24)(TEXTS), strict=True):
        ids, expected = tokenizer.encode(text if text.strip() else "", split_special_tokens=True), 0
        for place in range(1, len(ids)):
            seen = ids[0 if place < 24 else (place // 12 - 1) * 12 : place]
            expected += model(torch.tensor([seen])).logits[0, -1].log_softmax(-1)[ids[place]].item()
        assert (total, count) == (pytest.approx(expected, abs=1e-3), len(ids) - 1)
