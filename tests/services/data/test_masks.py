"""Which tokens SFT and pretraining train."""

import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from oarlock.hub.models import resolve_model
from oarlock_common.errors import InputError
from tests.support.models import BOS, EOS

# Ends turns with a token that is not the tokenizer's end token, as base models of the Qwen family do.
LINES = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
# Behaves as Qwen3's does: only the last turn keeps its reasoning, and it gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}[{{ m.role }}]{% set said = m.content.split('</think>')[-1] %}"
    "{% if m.role == 'assistant' and loop.last %}{{ m.content if said != m.content else '<think></think>' + said }}"
    "{% else %}{{ said }}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
OPENS_THINKING = LINES.replace("assistant\n{% endif", "assistant\n<think>{% endif")
# As DeepSeek-R1's, which drops the reasoning even of the last turn.
STRIPS_THINKING = OPENS_THINKING.replace("m.content", "m.content.split('</think>')[-1]")
# As Mistral's, which writes the system message only into a user's turn that is the last.
LAST_TURN_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[{{ 'Be: ' if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
WITH_TOOLS = LINES.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
)
NO_END_TOKEN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def shown(dataset, index=0):
    """Each sequence of a row as text, with its trained parts in angle quotes."""
    texts = []
    for sequence in dataset.take([index])[0].encoded.sequences:
        runs = itertools.groupby(zip(sequence.ids, sequence.trained, strict=True), lambda pair: pair[1])
        parts = [(trained, dataset.tokens.spell([token for token, _ in run])) for trained, run in runs]
        texts.append("".join(f"«{text}»" if trained else text for trained, text in parts))
    return texts


ONE_TURN = "<s>[user]Hi</s>[assistant]«Lima</s>»"
TWO_TURNS = "<s>[user]a</s>[assistant]«b</s>»[user]c</s>[assistant]«d</s>»"


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"prompt": "Hi", "response": "Lima"}, ONE_TURN),
        ({"Question": "Hi", "ANSWER": "Lima"}, ONE_TURN),
        ({"input": "Hi", "output": "Lima</s>\n"}, ONE_TURN),
        ({"instruction": "Hi", "input": "", "output": "Lima"}, ONE_TURN),
        ({"instruction": "Hi", "input": "you", "output": 7}, "<s>[user]Hi\n\nyou</s>[assistant]«7</s>»"),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, TWO_TURNS),
        ({"system": "Be", "prompt": "Hi", "completion": "s"}, "<s>[system]Be</s>[user]Hi</s>[assistant]«s</s>»"),
        ({"messages": chat("a", "b", "c", "d"), "answer": "not this"}, TWO_TURNS),
        ({"messages": chat("a", "b", "c", "d", "unanswered")}, TWO_TURNS),
        (
            {"conversations": [{"from": f, "value": v} for f, v in zip(["human", "gpt"] * 2, "abcd", strict=True)]},
            TWO_TURNS,
        ),
        ({"prompt": chat("a", "b", "c"), "completion": chat("c", "d")[1:]}, TWO_TURNS.replace("«b</s>»", "b</s>")),
        ({"prompt": chat("Hi"), "reward_model": {"ground_truth": "1"}, "extra_info": {"answer": "Lima"}}, ONE_TURN),
        ({"prompt": "a", "prompt_id": 1, "messages": chat("a", "b", "c", "d")}, TWO_TURNS),
        ({"prompt": "a", "response": chat("a", "b", "c", "d")}, TWO_TURNS),
        ({"messages": chat("a", "b", "c"), "response": "d"}, TWO_TURNS.replace("«b</s>»", "b</s>")),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]},
            TWO_TURNS.replace("«b</s>»", "b</s>"),
        ),
        ({"instruction": "c", "output": "d", "history": chat("a", "b")}, TWO_TURNS),
        ({"instruction": "Hi", "context": "you", "response": "a"}, "<s>[user]Hi\n\nyou</s>[assistant]«a</s>»"),
        (
            {"prompt": "Hi", "response": json.dumps(chat("a"))},
            f"<s>[user]Hi</s>[assistant]«{json.dumps(chat('a'))}</s>»",
        ),
        ({"messages": chat([{"type": "text", "text": "Hi"}], "Lima")}, ONE_TURN),
    ],
)
def test_each_layout_trains_the_assistant_with_one_start_and_one_end_token(read, row, expected):
    assert shown(read([row], "sft")) == [expected]


@pytest.mark.parametrize(
    "template, answer, expected",
    [
        ("Q: {}\nA: ", "Lima", "<s>Q: Capital of Peru?\nA:« Lima</s>»"),
        ("Q: {}\nA:", " Lima", "<s>Q: Capital of Peru?\nA:« Lima</s>»"),
        ("{} L", "ima", "<s>Capital of Peru? L«ima</s>»"),  # No letter of the prompt comes along.
    ],
)
def test_the_first_answer_token_is_trained(read, template, answer, expected):
    rows = read([{"prompt": "Capital of Peru?", "response": answer}], "sft", template=template)
    assert len(rows.tokens.encode(" Lima").ids) == 2  # The start token and one more, so the seam does merge.
    assert shown(rows) == [expected]


@pytest.mark.parametrize(
    "template, arguments, turns, expected",
    [
        (
            LINES,
            {},
            ("a", "end", "c", "d"),
            ["user\na<|end|>\nassistant\n«end<|end|>»\nuser\nc<|end|>\nassistant\n«d<|end|>»\n"],
        ),
        (OPENS_THINKING, {}, ("a", "b"), ["user\na<|end|>\nassistant\n<think>«</think>b<|end|>»\n"]),
        (OPENS_THINKING, {}, ("a", "<think>x</think>b"), ["user\na<|end|>\nassistant\n<think>«x</think>b<|end|>»\n"]),
        (
            STRIPS_THINKING,
            {},
            ("a", "<think>\nx</think>b"),
            ["user\na<|end|>\nassistant\n<think>«x</think>b<|end|>»\n"],
        ),
        (LAST_TURN_SYSTEM, {}, ("a", "b", "c", "d"), ["[Be: a]«b</s>»", "[a]b</s>[Be: c]«d</s>»"]),
        (NO_END_TOKEN, {}, ("a", "Lima"), ["user: a\n\nassistant:« Lima</s>»"]),
        (THINKING, {"enable_thinking": False}, ("a", "b"), ["[user]a</s>[assistant]<think></think>«b</s>»"]),
        (
            THINKING,
            {},
            ("a", "<think>x</think>b", "c", "<think>y</think>d"),
            [
                "[user]a</s>[assistant]«<think>x</think>b</s>»",
                "[user]a</s>[assistant]b</s>[user]c</s>[assistant]«<think>y</think>d</s>»",
            ],
        ),
    ],
)
def test_turns_are_trained_in_the_context_in_which_they_would_be_written(
    read, tiny_model, template, arguments, turns, expected
):
    rows = read([{"messages": chat(*turns)}], "sft", tiny_model(chat_template=template), chat_template_kwargs=arguments)
    assert shown(rows) == expected
    assert ("<|end|>" in rows.tokens.end_markers) == ("<|end|>" in template)


@pytest.mark.slow
def test_a_real_template_gives_its_own_tokens_and_keeps_a_leading_newline(read):
    model = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).path
    messages = chat("Hi", "\nLima", "More?", "No.")
    rows = read([{"messages": messages}], "sft", model)
    [text] = shown(rows)
    assert [part.partition("»")[0].strip(" ") for part in text.split("«")[1:]] == ["\nLima<|im_end|>", "No.<|im_end|>"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert rows.take([0])[0].encoded.sequences[0].ids == tokenizer.apply_chat_template(messages, return_dict=False)


def test_cut_and_dropped_rows_are_counted_and_a_cut_answer_has_no_end_token(read):
    rows = [{"prompt": p, "response": r} for p, r in [("a", "b"), ("a", "x" * 50), ("x" * 50, "b"), ("a", " ")]]
    found = read(rows, "sft", max_length=32)
    assert [line.partition(". The first")[0] for line in found.stats.describe_unused()] == [
        "1 of 4 rows cut",
        "1 of 4 rows dropped (prompt too long)",
        "1 of 4 rows dropped (empty response)",
    ]
    [cut] = found.take([1])[0].encoded.sequences
    assert len(found) == 2 and len(cut.ids) == 32 and EOS not in itertools.compress(cut.ids, cut.trained)
    assert len(read(rows, "sft", max_length=32, overlong="drop")) == 1
    with pytest.raises(InputError, match=r"line 2: it has \d+ tokens"):
        read(rows, "sft", max_length=32, overlong="error")
    with pytest.raises(InputError, match="no usable row"):
        read(rows[2:], "sft", max_length=32)


def test_conversations_are_the_same_as_jsonl_nested_parquet_and_json_strings(read, tmp_path):
    rows = [{"messages": chat("a", "b", "c", "d")}, {"messages": chat("é", "f")}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "nested.parquet")
    pq.write_table(pa.table({"messages": [json.dumps(row["messages"]) for row in rows]}), tmp_path / "text.parquet")
    sources = (rows, tmp_path / "nested.parquet", tmp_path / "text.parquet")
    assert len({read(source, "sft").fingerprint for source in sources}) == 1
    with pytest.raises(InputError, match="printed Python"):
        read([{"messages": str(chat("a", "b"))}], "sft")


def test_tool_calls_are_the_same_in_every_form_and_refused_by_a_template_without_them(read, tiny_model, tmp_path):
    calls = [{"name": "f", "arguments": {"city": "Lima"}}, {"name": "g", "arguments": {"n": 1}}]
    rows = [{"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{"function": call}]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "nested.parquet")
    sharegpt = [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": json.dumps(calls[0])}]}
    ]
    for source in (rows, tmp_path / "nested.parquet", sharegpt):
        [text] = shown(read(source, "sft", tiny_model(chat_template=WITH_TOOLS)))
        assert text.endswith(f"«{json.dumps(calls[0])}<|end|>»\n")
    with pytest.raises(InputError, match="leaves out message 2's tool call"):
        read(rows, "sft")


def test_an_empty_cell_in_the_first_row_does_not_choose_another_column(read):
    found = read([{"prompt": "a", "response": r, "answer": "no"} for r in (None, "Lima")], "sft")
    assert found.stats.dropped == {"empty response": 1} and shown(found)[0].endswith("«Lima</s>»")


def test_a_template_that_places_alpacas_input_gets_it_once(read):
    found = read([{"instruction": "a", "input": "b", "output": "c"}], "sft", template="{}|{input}|")
    assert shown(found) == ["<s>a|b|«c</s>»"]


def test_a_sentencepiece_tokenizer_gains_no_space_at_a_seam(read, tiny_model, tmp_path):
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(["<s>", "</s>", *"▁\na:x", ":x"])}, [(":", "x")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text("{}")
    [found] = read([{"prompt": "a:", "response": "x"}], "sft", tmp_path / "model").take([0])[0].encoded.sequences
    assert list(map(tokenizer.id_to_token, found.ids)) == ["▁", "a", ":", "x", "</s>"]
    assert found.trained == [False, False, False, True, True]


def test_a_csv_with_other_letter_case_gives_the_same_examples(read, tmp_path):
    (tmp_path / "rows.csv").write_text("Prompt;Response\r\nN/A;007\r\n")
    assert (
        read(tmp_path / "rows.csv", "sft").fingerprint
        == read([{"prompt": "N/A", "response": "007"}], "sft").fingerprint
    )


def test_a_missing_column_lists_the_ones_that_exist(read):
    with pytest.raises(InputError, match=r"no `response`; the row has prompt, reply\. .* data\.response_key"):
        read([{"prompt": "a", "reply": "b"}], "sft")


def test_pretraining_splits_a_long_text_and_trains_every_token_once(read):
    rows = read([{"text": "0123456789" * 4}], "pretrain", max_length=16)
    sequences = rows.take([0])[0].encoded.sequences
    assert [len(sequence.ids) for sequence in sequences] == [16, 16, 12] and sequences[0].ids[0] == BOS
    trained = [token for s in sequences for token in itertools.compress(s.ids, s.trained)]
    assert rows.tokens.spell(trained) == "0123456789" * 4 + "</s>"
