"""In a worker: a sequence-classification model as a reward. Samples of several groups share a forward pass."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from oarlock_common.errors import InputError, describe
from oarlock_common.model_files import weights_fingerprint
from oarlock_common.section import Int, Section
from oarlock_protos.v1.reward_pb2 import Part, ScoreReply, ScoreRequest, Verdict
from oarlock_reward import results
from oarlock_reward.options import read_options
from oarlock_reward.samples import Sample, samples_of
from oarlock_reward.workers.handler import Reply
from oarlock_reward.workers.protocol import Traits

_BATCHES_SORTED_TOGETHER = 4
_NO_LIMIT = 1 << 20


class ClassifierOptions(Section):
    label: str | None = None
    text: Literal["both", "completion"] = "both"
    batch_size: Int = Field(default=16, ge=1)
    max_length: Int | None = Field(default=None, ge=4)
    device: str = "cpu"
    dtype: Literal["fp32", "bf16"] = "fp32"


class Classifier:
    def __init__(self, part: Part) -> None:
        self._options = options = read_options(ClassifierOptions, json.loads(part.options_json or "{}"))
        try:
            import torch
            from transformers import AutoModelForSequenceClassification, AutoTokenizer
        except ImportError:
            raise InputError(
                "It needs torch and transformers. Install Oarlock with the `reward-model` extra."
            ) from None
        if weights_fingerprint(Path(part.target)) != part.fingerprint:
            raise InputError(f"The weights in {part.target} are missing or have changed. Restore them, or swap anew.")
        self._tokenizer = AutoTokenizer.from_pretrained(part.target, trust_remote_code=False, truncation_side="left")
        model, loaded = AutoModelForSequenceClassification.from_pretrained(
            part.target,
            dtype=torch.bfloat16 if options.dtype == "bf16" else torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if loaded["missing_keys"]:
            raise InputError(
                f"{part.target} is not a trained sequence-classification model: it lacks "
                f"{', '.join(sorted(loaded['missing_keys'])[:3])}, so its scores would be random."
            )
        self._model, self._config = model.to(options.device).eval(), model.config.get_text_config()
        self._own_pad_id = self._config.pad_token_id
        positions = getattr(self._config, "max_position_embeddings", None) or _NO_LIMIT
        self._max_length = min(options.max_length or _NO_LIMIT, self._tokenizer.model_max_length, positions)
        self._label = choose_label(model.config.id2label, options.label)
        gives = "its logit" if self._label is None else f"the probability of {model.config.id2label[self._label]}"
        self.traits = Traits(
            description=f"a model on {options.device}, giving {gives}",
            together=_BATCHES_SORTED_TOGETHER * options.batch_size,
        )

    def run(self, requests: list[bytes], reply: Reply) -> None:
        def answer(index: int, verdict: Verdict) -> None:
            reply(index, ScoreReply(verdicts=[verdict]).SerializeToString())

        encoded = {}
        for index, request in enumerate(requests):
            try:
                encoded[index] = self._encode(samples_of(ScoreRequest.FromString(request))[0])
            except Exception as error:
                answer(index, Verdict(error=f"could not read the sample: {describe(error)}"))
        order, size = sorted(encoded, key=lambda index: len(encoded[index][0])), self._options.batch_size
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            for index, score in zip(batch, self._scores([encoded[index][0] for index in batch]), strict=True):
                verdict = results.number_verdict(score)
                verdict.extras["truncated"] = encoded[index][1]
                answer(index, verdict)

    def _encode(self, sample: Sample) -> tuple[list[int], bool]:
        """The ids, and whether their start was cut off."""
        prompt = sample.row.get("prompt", "") if self._options.text == "both" else ""
        is_chat = bool(prompt and self._tokenizer.chat_template)
        if is_chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self._tokenizer.apply_chat_template(messages + sample.turns, tokenize=False)
        else:
            lead = prompt if isinstance(prompt, str) else "".join(f"{message['content']}\n" for message in prompt)
            text = lead + sample.transcript
        ids = self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)
        if not ids:
            raise ValueError("it is empty")
        if len(ids) <= self._max_length:
            return ids, False
        cut = self._tokenizer.encode(text, add_special_tokens=not is_chat, truncation=True, max_length=self._max_length)
        return cut, True

    def _scores(self, batch: list[list[int]]) -> list[float]:
        import torch

        # A causal model reads its score at the last token that is not padding. If it names no such token, one that
        # the batch lacks is used: with the end token, it would skip the real one that ends a turn.
        used, pad = {token for ids in batch for token in ids}, self._own_pad_id
        if pad is None:
            pad = self._config.pad_token_id = next(token for token in range(len(used) + 1) if token not in used)
        width, device = max(map(len, batch)), self._options.device
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in batch], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in batch], device=device)
        with torch.inference_mode():
            logits = self._model(input_ids=ids, attention_mask=mask).logits.float()
        if self._label is None:
            return logits[:, 0].tolist()
        independent = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self._label].tolist()


def choose_label(names: dict[int, Any], wanted: str | None) -> int | None:
    """None for a model with one output. The first of several is often the bad one, so it is never assumed."""
    if len(names) == 1 and not wanted:
        return None
    indices = {str(name).lower(): index for index, name in names.items()}
    for name in [wanted.lower()] if wanted else ["positive", *["label_1"] * (len(names) == 2)]:
        if name in indices:
            return None if len(names) == 1 else indices[name]
    raise InputError(
        f"Give the option `label`, to say which of these is rewarded: {', '.join(map(str, names.values()))}."
    )
