import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from oarlock.data import dataset
from oarlock.data.tokens import Tokens
from oarlock.hub.models import resolve_model
from oarlock_common.config.data_settings import DataSettings
from oarlock_common.errors import InputError
from tests.support.jobs import write_jsonl
from tests.support.models import BOS, EOS, VOCAB_SIZE

ROWS = [{"question": "Wie viel ist 3 + 4?\u2028Ünd", "answer": "007"}, {"question": "2024-01-01?", "answer": 42}]
USER = {"role": "user", "content": "Hi"}


def encoded(rows, index=0):
    return rows.take([index])[0].encoded


@pytest.fixture
def spell(tiny_model):
    return lambda encoded: AutoTokenizer.from_pretrained(tiny_model()).decode(encoded.sequences[0].ids)


@pytest.mark.parametrize(
    "prompt, settings, text",
    [
        ("Hi", {}, "<s>[user]Hi</s>[assistant]"),
        ([USER], {}, "<s>[user]Hi</s>[assistant]"),
        (json.dumps([USER]), {}, "<s>[user]Hi</s>[assistant]"),
        ("Hi", {"system_prompt": "Be"}, "<s>[system]Be</s>[user]Hi</s>[assistant]"),
        ("Hi", {"chat_template_kwargs": {"thinking": "no"}}, "<s>[user]Hi</s>[assistant]no"),
        ("Hi", {"chat": False}, "<s>Hi"),
        ("<s>Hi", {"chat": False}, "<s>Hi"),
        ("{Hi}", {"template": "Q: {}\nA:"}, "<s>Q: {Hi}\nA:"),
        ("Hi", {"template": "{prompt} {{{level}}}", "chat": True}, "<s>[user]Hi {3}</s>[assistant]"),
        ("[1, 2]", {"chat": False}, "<s>[1, 2]"),
    ],
)
def test_every_form_of_prompt_has_one_start_token(read, spell, prompt, settings, text):
    found = encoded(read([{"prompt": prompt, "level": 3}], **settings))
    assert spell(found) == text and found.sequences[0].ids.count(BOS) == 1


def test_values_keep_their_types(read):
    assert [encoded(read(ROWS), index).arguments["answer"] for index in (0, 1)] == ["007", 42]


def test_verl_parquet(read, spell, tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [USER],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 0, "answer": "working #### 72"},
    }
    pq.write_table(pa.Table.from_pylist([row] * 3), tmp_path / "train.parquet", row_group_size=2)
    prompts = read(tmp_path / "train.parquet")
    assert len(prompts) == 3 and spell(encoded(prompts, 2)) == "<s>[user]Hi</s>[assistant]"
    assert encoded(prompts, 2).arguments == row | {"answer": "72"}
    assert prompts.fingerprint == read([row] * 3).fingerprint


def test_a_closing_assistant_turn_is_the_answer_and_stays_out_of_the_prompt(read, spell):
    prompt = encoded(read([{"messages": [USER, {"role": "assistant", "content": "12"}]}]))
    assert spell(prompt) == "<s>[user]Hi</s>[assistant]" and prompt.arguments["answer"] == "12"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n{", "\n\ufeff{").encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(read, tmp_path, resave):
    (tmp_path / "saved.jsonl").write_bytes(resave("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)))
    assert read(tmp_path / "saved.jsonl").fingerprint == read(ROWS).fingerprint != read(ROWS[::-1]).fingerprint


@pytest.mark.parametrize(
    "content, message",
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3 is not JSON"),
        (b'["a"]', "line 1 is not a JSON object"),
        (b'{"text": "a", "id": 1}', "line 1: there is no `prompt`; the row has text, id"),
        (b'{"prompt": "a", "answer": 1}\n{"prompt": "b"}', "line 2: there is no `answer`"),
        (b'{"prompt": " "}', "line 1 has an empty `prompt`"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "message 1 has the role 'narrator'"),
        (b'{"prompt": [{"from": "human"}]}', "list of messages with `role` and `content`"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: this is not UTF-8"),
        (b"\n", "has no rows"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError) as refusal:
        read(tmp_path / "bad.jsonl")
    assert "bad.jsonl" in str(refusal.value) and message in str(refusal.value)


@pytest.mark.parametrize(
    "template", ["no place", "Solve: {answer}", "{} in \\boxed{}", "{question} in \\boxed{}", "{", "{missing}"]
)
def test_a_template_that_would_mangle_the_prompt_is_refused(read, template):
    with pytest.raises(InputError, match=r"data\.template"):
        read(ROWS, template=template)


def test_long_rows_are_skipped_with_a_reason_and_none_left_is_an_error(read):
    rows = [{"prompt": "x" * 200}, {"prompt": "short"}]
    prompts = read(rows)
    assert [prompts.take([0])[0].row, len(prompts)] == [1, 1] and "line 1 has" in prompts.dropped[0]
    with pytest.raises(InputError, match="no usable row: 1 of 1 rows dropped"):
        read(rows, limit=1)


def test_ids_beyond_the_tokenizer_decode_to_nothing(tiny_model):
    tokens = Tokens(resolve_model(str(tiny_model())), DataSettings(train="x"))
    assert tokens.decode([VOCAB_SIZE - 1, *tokens.encode("12").ids, VOCAB_SIZE - 2, EOS]) == "12"


def test_rows_beyond_the_check_are_read_only_when_needed(read, monkeypatch):
    monkeypatch.setattr(dataset, "CHECKED_ROWS", 2)
    rows = [{"prompt": "x" * 200}, {"prompt": "a"}, {"prompt": "x" * 200}, {"prompt": "b"}, {"other": 1}]
    found = read(rows)
    assert [(record.row, record.dropped) for record in found.take(range(3))] == [
        (1, ""),
        (2, "prompt too long"),
        (3, ""),
    ]
    with pytest.raises(InputError, match="line 5: there is no `prompt`"):
        found.take([3])
    assert found.fingerprint != read([*rows[:4], {"prompt": "c"}]).fingerprint
    assert read(rows, bad_rows="drop").take([3])[0].dropped == "unreadable"


def test_a_later_file_with_other_columns_is_refused_at_the_start(read, monkeypatch, tmp_path):
    monkeypatch.setattr(dataset, "CHECKED_ROWS", 2)
    files = [write_jsonl(tmp_path / f"{key}.jsonl", [{key: "a"}] * 5) for key in ("prompt", "other", "question")]
    with pytest.raises(InputError, match=r"other\.jsonl, line 1: there is no `prompt`"):
        read(files[0], train=list(map(str, files)), bad_rows="drop")


def test_a_template_that_prints_the_date_gets_the_runs_first(tiny_model):
    model = resolve_model(str(tiny_model(chat_template="{{ strftime_now('%Y') }}")))
    assert Tokens(model, DataSettings(train="x"), datetime.datetime(1999, 1, 1)).chat.render([USER], True) == "1999"
