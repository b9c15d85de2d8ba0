"""A model's batched scores equal plain transformers', one text at a time."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from oarlock.jobs.job_file import build_reward
from oarlock.jobs.scorers import pinned, read_scorer
from oarlock_common.errors import InputError
from oarlock_protos.v1.reward_pb2 import ScoreReply, ScoreRequest, ScoreSample
from oarlock_reward.scorers.classifier import Classifier, choose_label

TEXTS = ["twelve", "A boat with rowers covers miles of the river.", "", "Lima " * 9, "7"]


def part_of(folder, *options):
    return pinned(read_scorer(build_reward(f"model:{folder}", options))).parts[0]


def verdicts(part, texts):
    samples = [ScoreSample(completion=text, arguments_json=json.dumps({"prompt": "What?"})) for text in texts]
    replies = {}
    Classifier(part).run([ScoreRequest(samples=[each]).SerializeToString() for each in samples], replies.__setitem__)
    return [ScoreReply.FromString(replies[index]).verdicts[0] for index in range(len(texts))]


@pytest.fixture
def reward_model(tiny_model, tmp_path):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1).save_pretrained(tmp_path / "rm")
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path / "rm")
    return tmp_path / "rm"


@torch.no_grad()
def test_a_causal_model_with_no_pad_token_is_read_at_the_end_of_the_chat(reward_model):
    model, tokenizer = (
        kind.from_pretrained(reward_model) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    chats = [[{"role": "user", "content": "What?"}, {"role": "assistant", "content": text}] for text in TEXTS]
    encoded = [tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats]
    found = verdicts(part_of(reward_model, "batch_size=3"), TEXTS)
    assert [v.score for v in found] == pytest.approx([model(ids).logits.item() for ids in encoded], abs=1e-4)

    [cut] = verdicts(part_of(reward_model, "max_length=8"), TEXTS[1:2])
    assert (
        cut.score == pytest.approx(model(encoded[1][:, -8:]).logits.item(), abs=1e-4) and cut.extras["truncated"] == 1
    )


def test_a_model_with_no_trained_head_or_with_changed_weights_is_refused(reward_model, tiny_model):
    with pytest.raises(InputError, match=r"lacks score.weight, so its scores would be random"):
        Classifier(part_of(tiny_model()))
    part = part_of(reward_model)
    shutil.copy(tiny_model() / "model.safetensors", reward_model)
    with pytest.raises(InputError, match="have changed"):
        Classifier(part)


def test_the_rewarded_label_is_never_guessed():
    assert choose_label({0: "LABEL_0"}, None) is None
    assert choose_label({0: "POSITIVE", 1: "NEGATIVE"}, None) == 0
    assert choose_label({0: "LABEL_0", 1: "LABEL_1"}, None) == 1
    assert choose_label({0: "clean", 1: "toxic"}, "Clean") == 0
    for labels in ({0: "clean", 1: "toxic"}, {0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"}):
        with pytest.raises(InputError, match="option `label`"):
            choose_label(labels, None)
