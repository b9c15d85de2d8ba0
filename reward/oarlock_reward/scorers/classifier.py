"""A sequence-classification reward model, run in a worker process."""

from typing import Any, Literal

from oarlock_common.chat.template import ChatTemplate
from oarlock_common.errors import InputError
from oarlock_reward.samples import Sample
from oarlock_reward.scorers.model import ModelOptions, ModelScorer


class ClassifierOptions(ModelOptions):
    label: str | None = None
    text: Literal["both", "completion"] = "both"
    normalize: bool = False


class Classifier(ModelScorer):
    options_class = ClassifierOptions

    def _class_name(self) -> str:
        return "AutoModelForSequenceClassification"

    def _prepare(self) -> str:
        names = self._model.config.id2label
        ends = list(filter(None, [self._tokenizer.eos_token]))
        self._chat = ChatTemplate(self._tokenizer, self._format.chat_template_kwargs, ends)
        self._label = choose_label(names, self._options.label)
        return "its logit" if self._label is None else f"the probability of {names[self._label]}"

    def _encode(self, sample: Sample) -> tuple[list[int], bool, Any]:
        tokenizer = self._tokenizer
        form = self._format
        prompt = self._prompt(sample) if self._options.text == "both" else ""
        has_chat = bool(tokenizer.chat_template)
        if is_chat := bool(prompt) and (form.is_chat(has_chat) if isinstance(prompt, str) else has_chat):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            own = sample.row.get("system") if self._is_ours else None
            system = own if isinstance(own, str) and own.strip() else form.system_prompt
            if system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system}, *messages]
            chat = messages + sample.turns
            if form.format >= 2:
                text = self._chat.whole(chat, tools if isinstance(tools := sample.row.get("tools"), list) else None)
            else:
                text = tokenizer.apply_chat_template(chat, tokenize=False, **form.chat_template_kwargs)
        else:
            text = self._as_text(prompt) + sample.transcript + (tokenizer.eos_token if self._is_ours else "")
        ids = tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)
        if not ids:
            raise ValueError("it is empty")
        if len(ids) <= self._max_length:
            return ids, False, None
        cut = tokenizer.encode(text, add_special_tokens=not is_chat, truncation=True, max_length=self._max_length)
        return cut, True, None

    def _scores(self, inputs: dict[str, Any], details: list[Any]) -> list[float]:
        logits = self._model(**inputs).logits.float()
        if self._label is None:
            stored = self._model.config if self._options.normalize else None
            return ((logits[:, 0] - getattr(stored, "mean", 0)) / getattr(stored, "std", 1)).tolist()
        independent = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self._label].tolist()


def choose_label(names: dict[int, Any], wanted: str | None) -> int | None:
    """Returns the index of the rewarded label, or None for a model with one output.

    The first of several labels is often the bad one, so it is never assumed.
    """
    if len(names) == 1 and not wanted:
        return None
    indices = {str(name).lower(): index for index, name in names.items()}
    for name in [wanted.lower()] if wanted else ["positive", *["label_1"] * (len(names) == 2)]:
        if name in indices:
            return None if len(names) == 1 else indices[name]
    raise InputError(
        f"Give the option `label`, to say which of these is rewarded: {', '.join(map(str, names.values()))}."
    )
