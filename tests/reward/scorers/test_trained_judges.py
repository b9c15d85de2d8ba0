"""A reward model or a PRM is served the very tokens that it was trained on."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from oarlock_common.formats.judging import FORMAT_KEY, JudgeFormat
from oarlock_protos.v1.reward_pb2 import ScoreReply, ScoreRequest, ScoreSample
from oarlock_reward.workers.__main__ import open_handler
from tests.reward.scorers.test_classifier import part_of
from tests.support import kinds
from tests.support.settings import make_settings


def served(settings, folder, prompt, completions, *options):
    shutil.copytree(settings.model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {FORMAT_KEY: JudgeFormat.of(settings).model_dump()}
    (folder / "config.json").write_text(json.dumps(config))
    samples, scores = (
        [ScoreSample(completion=each, arguments_json=json.dumps({"prompt": prompt})) for each in completions],
        {},
    )
    open_handler(None, part_of(folder, *options)).run(
        [ScoreRequest(samples=[sample]).SerializeToString() for sample in samples],
        lambda index, reply: scores.update({index: ScoreReply.FromString(reply).verdicts[0]}),
    )
    assert not any(verdict.error for verdict in scores.values())
    return [scores[index].score for index in range(len(samples))]


@pytest.mark.parametrize("pad", [None, 1])
@pytest.mark.parametrize(
    "data", [{}, {"chat": False}, {"template": "Q: {}\nA:"}, {"system_prompt": "Be brief."}], ids=str
)
def test_a_reward_model(tiny_model, tmp_path, data, pad):
    folder, row = tiny_model(head="SequenceClassification", num_labels=1, pad_token_id=pad), kinds.PAIRS[1]
    settings, model = (
        make_settings(kind="reward_model", model=str(folder), data=data),
        kinds.load(folder, "SequenceClassification"),
    )
    [pair], _ = kinds.read_batch(settings, [row], tmp_path)
    trained_on = [model.score(model.model(torch.tensor([each.ids]))[0])[0, each.trained].item() for each in pair]
    found = served(settings, tmp_path / "model", row["prompt"], [row["chosen"], row["rejected"]])
    assert found == pytest.approx(trained_on, abs=1e-4)


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_prm(tiny_model, tmp_path, is_marked):
    head, row = ("CausalLM", kinds.MARKED[0]) if is_marked else ("TokenClassification", kinds.STEPS[0])
    prompt, answer = ("What?", "twelve\n7") if is_marked else (row["prompt"], "\n".join(row["completions"]))
    settings = make_settings(
        kind="prm", model=str(tiny_model(head=head)), prm={"placeholder": "ки" if is_marked else None}
    )
    [[sequence]], _ = kinds.read_batch(settings, [row], tmp_path)
    logits = kinds.load(settings.model, head)(torch.tensor([sequence.ids])).logits[0, sequence.trained]
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    chances = (logits[:, tokenizer.convert_tokens_to_ids(["-", "+"])] if is_marked else logits).softmax(-1)[:, 1]
    for way, expected in {"min": chances.min(), "product": chances.prod(), "last": chances[-1]}.items():
        found = served(settings, tmp_path / "model", prompt, [answer, "", "7\n" * 400], f"steps={way}")
        assert found[0] == pytest.approx(expected.item(), abs=1e-5)
