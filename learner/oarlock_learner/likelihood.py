"""Scores texts in one process, for `oarlock likelihood`: python -m oarlock_learner.likelihood REQUEST REPLY"""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer

from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError
from oarlock_common.process import devices
from oarlock_common.serving.service import PlainHandler, run_process
from oarlock_learner.batching.packing import Pack, tree_tokens
from oarlock_learner.model.loading import load_policy
from oarlock_learner.model.model_heads import is_masked_model
from oarlock_protos.v1.learner_pb2 import Example

_LONGEST_CONTEXT = 8192
_CPU_TOKENS = 1024  # A larger pass would spill out of the caches.
_PROBE_TEXT = "Four rowers take a boat twelve miles down the river, at about the pace of a walk."


def masked_copies(ids: list[int], lead: int, trail: int, mask: int, context: int) -> Iterator[Example]:
    """Yields a copy of the text for each token, with that token masked, for a masked LM's pseudo-log-likelihood.

    The `lead` and `trail` special tokens are never masked. A long text is cut to a window around the masked token.
    """
    before = ids[:lead]
    body = ids[lead : len(ids) - trail]
    after = ids[len(ids) - trail :]
    width = min(len(body), context - lead - trail)
    for place, token in enumerate(body):
        start = min(max(0, place - width // 2), len(body) - width)
        shown = [*before, *body[start:place], mask, *body[place + 1 : start + width], *after]
        trained = [index == lead + place - start for index in range(len(shown))]
        yield Example(prompt_ids=shown[:1], completion_ids=[*shown[1:], 0], trained=trained, targets=[token])


def windows(ids: list[int], context: int) -> Iterator[Example]:
    """Yields sliding windows that predict each token but the first exactly once.

    Every window after the first has half a window of context before the tokens that it predicts.
    """
    start = 1
    end = context
    while start < len(ids):
        yield Example(prompt_ids=ids[end - context : start], completion_ids=ids[start:end])
        start = end
        end = end + context // 2


class Likelihood:
    def __init__(self, model: str, context: int | None, dtype: str = "fp32", batch_tokens: int = 16384) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._is_masked = is_masked_model(model)
        self._context = min(context or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
        self._device = torch.device(devices.detect()[0].kind)
        self._batch_tokens = min(batch_tokens, _CPU_TOKENS) if self._device.type == "cpu" else batch_tokens
        job = {"kind": "mlm" if self._is_masked else "pretrain", "model": model, "output_dir": "."}
        settings = JobSettings.model_validate(
            job | {"data": {"train": ".", "max_length": self._context}, "learner": {"dtype": dtype}}
        )
        if len(probe := self._tokenizer.encode(_PROBE_TEXT)[: min(32, self._context - 1)]) < 4:
            raise InputError(f"{model} has no tokenizer. Save the model's tokenizer there too.")
        self._policy = load_policy(settings, model, probe, self._device).requires_grad_(False)

    def _examples(self, text: str) -> Iterator[Example]:
        """Tokenizes a text into the examples that score it. Text that spells a special token stays plain text."""
        tokenizer = self._tokenizer
        found = tokenizer(text, split_special_tokens=True, return_special_tokens_mask=True, verbose=False)
        ids = found["input_ids"]
        is_added = found["special_tokens_mask"]
        if all(is_added) or not text.strip():
            return iter(())
        lead = is_added.index(0)
        trail = is_added[::-1].index(0)
        if self._is_masked:
            return masked_copies(ids, lead, trail, tokenizer.mask_token_id, self._context)
        starts = (*ids[:lead], tokenizer.bos_token_id, tokenizer.eos_token_id)
        start = [token for token in starts if token is not None][:1]
        return windows(start + ids[lead : len(ids) - trail], self._context)

    def _packs(self, texts: Sequence[str]) -> Iterator[Pack]:
        pack = Pack()
        room = 0
        for number, text in enumerate(texts):
            for example in self._examples(text):
                example.group = number
                if (tokens := tree_tokens([example])) > room:
                    yield from [pack] if pack else []
                    pack = []
                    room = self._batch_tokens
                pack.append([example])
                room -= tokens
        yield from [pack] if pack else []

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> list[tuple[float, int]]:
        """Returns each text's log-likelihood, and the number of tokens that it sums over."""
        distinct = list(dict.fromkeys(texts))
        totals = [0.0] * len(distinct)
        counts = [0] * len(distinct)
        for pack in self._packs(distinct):
            batch = self._policy.collate(pack, self._device)
            logprobs = iter(self._policy(batch).logprobs.tolist())
            for example, length in zip(batch.examples, batch.lengths.tolist(), strict=True):
                totals[example.group] += sum(itertools.islice(logprobs, length))
                counts[example.group] += length
        found = dict(zip(distinct, zip(totals, counts, strict=True), strict=True))
        return [found[text] for text in texts]


async def _main() -> int:
    request = json.loads(Path(sys.argv[1]).read_text())
    texts = request.pop("texts")
    Path(sys.argv[2]).write_text(json.dumps(Likelihood(**request)(texts)))
    return 0


if __name__ == "__main__":
    run_process(_main, PlainHandler())
