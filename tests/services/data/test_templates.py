"""What is trained under each trait of a chat template, and what becomes of anything that it leaves out."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock.data.conversations import Conversation
from oarlock.data.encoders import Encoded
from oarlock.data.feedback import feedback_ids
from oarlock.data.messages import as_messages
from oarlock.jobs.job_file import build_job
from oarlock_common.chat.template import ChatTemplate
from oarlock_common.errors import InputError
from tests.services.data.test_masks import THINKING, shown
from tests.support import chats
from tests.support import templates as t
from tests.support.models import build_tokenizer

ASK = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
RESULT = {"role": "tool", "content": "R"}


def calling(*arguments, **more):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": None, "tool_calls": calls, **more}


@pytest.fixture
def under(read, tmp_path):
    """Returns a function that reads rows under a template."""

    def rows_under(template, rows, kind="sft", **data):
        tokenizer = build_tokenizer(template)
        tokenizer.add_tokens(t.SPECIAL, special_tokens=True)
        tokenizer.save_pretrained(model := tmp_path / "model")
        (model / "config.json").write_text("{}")
        is_chat = isinstance(rows, list) and ("role" in rows[0] or "from" in rows[0])
        return read([{"messages": rows}] if is_chat else rows, kind, model, **{"max_length": 300} | data)

    return rows_under


CALLED = '[user]Q</s>[assistant]«call f {"a": 1};</s>»'
CASES = {
    "a turn keeps its header when it changes the history": (
        t.CHANNELS,
        [ASK, calling({"a": 1}, reasoning_content="T"), RESULT, REPLY],
        '[user]Q<|end|>[assistant]«<|to|>self<|say|>T<|end|>[assistant]<|to|>tools.f<|say|>{"a": 1}<|call|>»'
        "[f]R<|end|>[assistant]«<|to|>user<|say|>A</s>»",
    ),
    "inline reasoning goes where the template has it": (
        t.CHANNELS,
        [ASK, REPLY | {"content": "<think>\nT\n</think>\n\nA"}],
        "[user]Q<|end|>[assistant]«<|to|>self<|say|>T<|end|>[assistant]<|to|>user<|say|>A</s>»",
    ),
    "an opened block is closed": (t.EMPTY_BLOCK, [ASK, REPLY], "[user]Q</s>[assistant]<think>\n«</think>A</s>»"),
    "a field of reasoning is put back": (
        t.STRIPS_REASONING,
        [ASK, REPLY | {"thinking": "T"}],
        "[user]Q</s>[assistant]<think>\n«T\n</think>\n\nA</s>»",
    ),
    "words that mention the tags are no reasoning": (
        t.PLAIN.replace("[assistant]", "[assistant]<think>"),
        [ASK, REPLY | {"content": "Use <think> and </think>."}],
        "[user]Q</s>[assistant]<think>«</think>Use <think> and </think>.</s>»",
    ),
    "a template that knows no reasoning trains it as text": (
        "{% for m in messages %}{{ '[Q] ' + m.content + ' [/Q]' if m.role == 'user' else ' ' + m.content + '</s>' }}"
        "{% endfor %}",
        [ASK, REPLY | {"content": "<think>T</think>A"}],
        "[Q] Q [/Q]« <think>T</think>A</s>»",
    ),
    "a developer is a system": (
        t.FOUR_ROLES,
        [{"role": "developer", "content": "D"}, ASK, REPLY],
        "[system]D</s>[user]Q</s>[assistant]«A</s>»",
    ),
    "the older call and its result": (
        t.FOUR_ROLES,
        [
            *(ASK, {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": '{"a": 1}'}}),
            *({"role": "function", "content": {"b": None}}, REPLY),
        ],
        CALLED + '[tool]{"b": null}</s>[assistant]«A</s>»',
    ),
    "the next role ends a turn": (
        t.NEXT_ROLE,
        [ASK, calling({}), RESULT, REPLY, ASK, REPLY],
        "<|user|>Q<|assistant|>«call f {};<|tool|>»R<|assistant|>«A<|user|>»Q<|assistant|>«A<|user|>»",
    ),
    "the last closing token ends a turn": (t.TWO_CLOSERS, [ASK, REPLY], "[user]Q<|end|>[assistant]«A<|done|><|end|>»"),
    "arguments as text": (t.TEXT_ARGUMENTS, [ASK, calling('{"a": 1}')], CALLED),
    "no arguments": (t.PLAIN, [ASK, calling("")], CALLED.replace('"a": 1', "")),
    "a null argument": (t.PLAIN, [ASK, calling({"a": None})], CALLED.replace("1", "null")),
    "words before a call": (
        t.PLAIN,
        [
            *({"from": "human", "value": "Q"}, {"from": "gpt", "value": "Wait."}),
            {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        ],
        CALLED.replace("«", "«Wait."),
    ),
    "reasoning before a call": (
        t.PLAIN,
        [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": '<think>T</think>\n{"name": "f", "arguments": {"a": 1}}'},
        ],
        CALLED.replace("«", "«<think>T</think>"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_trained(under, case):
    template, messages, expected = CASES[case]
    rows = under(template, messages)
    assert shown(rows) == [expected] and not rows.stats.omitted


def test_the_tokens_that_end_a_turn_stop_generation_and_no_others(under):
    ends = {
        each: set(under(each, [ASK, REPLY]).tokens.end_markers) for each in (t.NEXT_ROLE, t.CHANNELS, t.TWO_CLOSERS)
    }
    assert list(ends.values()) == [{"</s>", "<|user|>", "<|tool|>"}, {"</s>", "<|call|>"}, {"</s>", "<|end|>"}]


@pytest.mark.parametrize(
    "template, messages, kind, refusal",
    [
        (t.NO_RESULTS, [ASK, calling({}), RESULT | {"content": "A"}, REPLY], "sft", r"message 3's text \(role `tool`"),
        (t.NO_RESULTS, [ASK, calling({}), RESULT], "grpo", "message 3's text"),
        (t.FIRST_CALL_ONLY, [ASK, calling({"a": 1}, {"a": 1})], "sft", "message 2's tool call"),
        (t.NO_NULLS, [ASK, REPLY, ASK, calling({"a": None})], "sft", "message 4's tool call's argument"),
        (t.PLAIN, [ASK | {"content": [{"type": "image"}, {"type": "text", "text": "Q"}]}], "grpo", "1 has image"),
    ],
)
def test_what_would_vanish_is_refused_by_row_and_message(under, template, messages, kind, refusal):
    with pytest.raises(InputError, match=f"line 1: .*{refusal}"):
        under(template, messages, kind)


def test_what_a_template_has_no_place_for_is_counted(under):
    tools = [{"name": "f"}]
    rows = [{"messages": [ASK, REPLY | more], "tools": tools} for more in ({}, {"reasoning": "T"}, {"thinking": "T"})]
    schemas, reasoning = under(t.PLAIN, rows).stats.describe_unused()
    assert schemas.startswith("3 of 3 rows have tool schemas")
    assert reasoning.startswith("2 of 3 rows have reasoning") and reasoning.endswith("line 2.")
    assert shown(under(t.WRAPPED_TOOLS, rows))[0].startswith("<f>[user]")
    earlier = [ASK, REPLY | {"content": "<think>T</think>A"}, ASK, REPLY]
    assert not under(THINKING, earlier).stats.omitted  # It is trained in its own turn.
    assert under(THINKING, earlier, trained="last").stats.omitted == {"reasoning": 1}


def test_a_whole_text_keeps_its_reasoning_and_its_end(under):
    def thinking(words):
        return f"<think>\n{words}\n</think>\nA"

    [text] = shown(under(t.STRIPS_REASONING, [ASK, REPLY | {"content": thinking("T")}], trained="all"))
    assert text.endswith("[assistant]<think>\nT\n</think>\nA</s>»")
    assert shown(under(t.NEXT_ROLE, [ASK, REPLY], trained="all"))[0].endswith("A<|user|>»")
    pair = {"prompt": "Q", "chosen": thinking("T"), "rejected": thinking("U")}
    assert not under(t.STRIPS_REASONING, [pair], "reward_model").stats.dropped


def test_nulls_that_only_pad_are_removed(under, tmp_path):
    rows = [{"messages": [ASK, calling(arguments)]} for arguments in ({"a": 1}, {"b": "x"})]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    tools = [{"name": "f", "parameters": {"properties": {"a": {"default": None}, "b": None}}}]
    exported = pq.read_table(path).to_pylist()[0] | {"tools": tools}
    assert shown(under(t.PLAIN, path)) == shown(under(t.PLAIN, [exported])) == [CALLED]
    assert '{"a": {"default": null}}' in shown(under("{{ tools | tojson }}" + t.PLAIN, [exported]))[0]


@pytest.mark.parametrize("template", [t.CHANNELS, t.NEXT_ROLE, t.PLAIN])
def test_a_tools_result_follows_a_sampled_call_as_in_the_whole_chat(under, template):
    tokens = under(template, [ASK, REPLY]).tokens
    chat = as_messages([ASK, calling({"a": 1}), RESULT])
    turn = tokens.chat.turn(chat[:2], None)
    said = tokens.encode(turn.said, rendered=True).ids
    told = feedback_ids(tokens, Encoded([], context=[ASK]), "tool", "R", said)
    assert turn.prompt + tokens.spell(said + told) == tokens.chat.render(chat, True)


def test_a_job_names_another_template(read, tmp_path):
    (tmp_path / "other.jinja").write_bytes(b"\xef\xbb\xbf" + t.TWO_CLOSERS.encode())
    tree = {"kind": "sft", "model": "m", "output_dir": "o", "data": {"train": "t"}}
    text = build_job(tree, [f"data.chat_template={tmp_path}/other.jinja"]).data.chat_template
    build_tokenizer({"default": t.PLAIN, "other": t.TWO_CLOSERS}).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    for given in (text, "other"):
        [found] = shown(read([{"messages": [ASK, REPLY]}], "sft", tmp_path, chat_template=given))
        assert found == "[user]Q<|end|>[assistant]«A<|done|><|end|>»"
    with pytest.raises(InputError, match=r"nor one of the model's templates \(default, other\)"):
        read([{"messages": [ASK, REPLY]}], "sft", tmp_path, chat_template="another")


def test_a_long_chat_is_rendered_a_constant_number_of_times_over():
    def rendered_messages(exchanges):
        tokenizer = build_tokenizer(t.PLAIN)
        apply, counts = tokenizer.apply_chat_template, []
        template = ChatTemplate(tokenizer, {}, ["</s>"])
        tokenizer.apply_chat_template = lambda chat, **options: counts.append(len(chat)) or apply(chat, **options)
        chat, _ = chats.draw_chat(random.Random(0), exchanges, plain=True)
        conversation = Conversation(template, as_messages(chat), 0, None)
        assert not conversation.check()
        [(text, spans)] = conversation.texts()
        assert [text[a:b] for a, b in spans] == [message["content"] + "</s>" for message in chat[1::2]]
        return sum(counts)

    assert rendered_messages(160) < 4.2 * rendered_messages(40)


def test_a_template_that_counts_its_turns_is_not_taken_for_one_that_does_not(under):
    chat, _ = chats.draw_chat(random.Random(0), 10, plain=True)
    counting = t.PLAIN.replace("{{ m.content }}", "{{ loop.index }}:{{ m.content }}")
    [text] = shown(under(counting, chat, max_length=900))
    assert [part.partition(":")[0] for part in text.split("«")[1:]] == [str(n) for n in range(2, 21, 2)]


def test_only_the_beginning_of_a_huge_row_is_tokenized(read):
    rows = [{"prompt": "a", "response": "b c " * 200_000}, {"prompt": "b c " * 200_000, "response": "a"}]
    huge = read(rows, "sft")
    assert huge.take([0])[0].encoded == read([{"prompt": "a", "response": "b c " * 200}], "sft").take([0])[0].encoded
    assert "has over 100 tokens" in huge.dropped[1]


@pytest.mark.parametrize("kind", ["dpo", "reward_model"])
def test_a_pair_whose_prompt_is_in_an_unread_column_is_refused(read, kind):
    pair = {"chosen": "The city is Oslo.", "rejected": "The city is Cork."}
    with pytest.raises(InputError, match=r"`scenario` is not read.*data\.prompt_key=scenario"):
        read([{"id": "a1", "scenario": "Which city?", **pair}], kind)
    with pytest.raises(InputError, match=r"line 2: .*`prompt` is not read"):
        read([pair, {"prompt": "Which city?", **pair}], kind)
    whole = {side: f"Which city?\n{text}" for side, text in pair.items()}
    assert len(read([{"id": "a1", "score": "3.5", **pair}, {"note": "Seen twice.", **whole}], kind)) == 2


@pytest.mark.parametrize(
    "column", [{"images": ["a.png"]}, {"Image": {"path": "a.png"}}, {"videos": '["a.mp4"]'}, {"img_path": "a.jpg"}]
)
def test_a_row_with_images_is_refused(read, column):
    row = {"prompt": "Q", "response": "A", "images": [], "image": "python:3.11", "audio": False}
    with pytest.raises(InputError, match=f"line 2: it has `{next(iter(column))}`"):
        read([row, row | column], "sft")


def test_a_spreadsheets_total_is_no_prompt(read, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\nTotal,4\nQ,3\nTotal,7\n")
    assert read(tmp_path / "rows.csv").stats.dropped == {"a total": 1}
    assert json.dumps(read(tmp_path / "rows.csv").dropped).count("line 4") == 1
