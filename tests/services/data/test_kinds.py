"""How rows are read for reward models, DPO, KTO, PRMs and masked models."""

import itertools
from collections import Counter

import pytest

from oarlock.data.rows import open_data
from oarlock_common.errors import InputError
from tests.support import kinds
from tests.support.jobs import write_jsonl
from tests.support.settings import make_settings


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def shown(data, sequence):
    runs = itertools.groupby(zip(sequence.ids, sequence.trained, strict=True), lambda pair: pair[1])
    return "".join(
        ("«{}»" if trained else "{}").format(data.tokens.spell([t for t, _ in run])) for trained, run in runs
    )


def first_row(data):
    return [shown(data, sequence) for sequence in data.take([0])[0].encoded.sequences]


def drawn(data, epoch=0):
    return data.reader.encoder.for_step({each.row: each.encoded for each in data.take(range(len(data)))}, epoch)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": chat("q"), "chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]},
        {"chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"Question": "q", "Chosen": "a</s>", "Rejected": "b"},
    ],
)
def test_every_layout_of_a_pair_gives_the_same_tokens(read, row):
    assert first_row(read([row], "dpo")) == [f"<s>[user]q</s>[assistant]«{side}</s>»" for side in "ab"]
    assert first_row(read([row], "reward_model")) == [f"<s>[user]q</s>[assistant]{side}«</s>»" for side in "ab"]


def test_pairs_with_no_prompt_part_where_they_differ(read):
    row = {"chosen": "1 2 3", "rejected": "1 2 45"}
    assert first_row(read([row], "dpo")) == ["<s>1 2 «3</s>»", "<s>1 2 «45</s>»"]
    row = {"chosen": chat("q", "a", "r", "b"), "rejected": chat("q", "a", "r", "c")}
    assert first_row(read([row], "dpo"))[1] == "<s>[user]q</s>[assistant]a</s>[user]r</s>[assistant]«c</s>»"


@pytest.mark.parametrize("kind", ["dpo", "reward_model"])
def test_a_pair_with_nothing_to_compare_is_dropped(read, kind):
    sides = [("a", "b"), ("a", "a"), ("a", " "), ("a", []), ("7" * 200, "7" * 200 + "8")]
    data = read([{"prompt": "q", "chosen": a, "rejected": b} for a, b in sides], kind)
    assert data.stats.dropped == {"sides alike": 2, "empty response": 2}


def test_kto_gives_each_prompt_the_next_rows_response_too(read):
    rows = [{"prompt": "p", "completion": "a", "label": "True"}, {"prompt": "q" * 60, "completion": "b", "label": 0}]
    data = read([*rows, {"prompt": "r", "completion": "7" * 60, "label": True}], "kto", chat=False)
    found = [[(each.side, shown(data, each)) for each in row] for row in drawn(data)]
    assert found[0] == [("desirable", "<s>p«a</s>»"), ("mismatched", "<s>p«b</s>»")]
    assert found[1] == [("undesirable", f"<s>{'q' * 60}«b</s>»"), ("mismatched", f"<s>{'q' * 60}«{'7' * 39}»")]
    whole = read([{"messages": chat("q", "a", "r", "b"), "label": False}], "kto")
    assert first_row(whole) == ["<s>[user]q</s>[assistant]a</s>[user]r</s>[assistant]«b</s>»"]


def test_steps_are_judged_at_their_ends(read):
    data = read(kinds.STEPS, "prm")
    assert first_row(data) == ["<s>What? twelve miles«\n»7«\n»Lima«\n»"]
    assert [sequence.labels for [sequence] in drawn(data)] == [[1, 0, 1], [0], [1, 0.7]]
    data = read(kinds.MARKED, "prm", sections={"prm": {"placeholder": "ки"}})
    [sequence] = drawn(data)[0]
    ends = [data.tokens.spell(sequence.ids[: place + 1]) for place, read in enumerate(sequence.trained) if read]
    assert (ends, sequence.labels) == (["<s>What? twelve ки", "<s>What? twelve ки\n7 ки"], [1, 0])
    cut = read([{"prompt": "q", "completions": ["a", "7" * 200], "labels": [False, True]}], "prm")
    assert (first_row(cut), drawn(cut)[0][0].labels, cut.stats.cut) == (["<s>qa«\n»"], [0], 1)


@pytest.mark.parametrize(
    "kind, row, message",
    [
        ("dpo", {"prompt": "q", "good": "a", "rejected": "b"}, "no `chosen`.* set data.chosen_key"),
        ("dpo", {"chosen": chat("q", "a"), "rejected": chat("r", "b")}, "do not start with the same prompt"),
        ("dpo", {"chosen": chat("q", "a"), "rejected": chat("r", "b"), "system": "s"}, "the same prompt"),
        ("prm", {"prompt": "q", "completions": [{"text": "a"}], "labels": [True]}, "should be text"),
        ("kto", {"prompt": "q", "completion": "a", "label": -1}, "should be true or false"),
        ("kto", {"prompt": "q", "completion": "a"}, "set data.label_key"),
        ("prm", {"prompt": "q", "completions": ["a", "b"], "labels": [True]}, "2 step.* and 1 label"),
        ("prm", {"prompt": "q", "completions": ["a"], "labels": [2]}, "a number from 0 to 1"),
        ("prm", kinds.MARKED[0], "prm.placeholder"),
        ("mlm", kinds.TEXTS[0], "needs a model with a mask token"),
    ],
)
def test_a_row_that_cannot_be_read_is_explained(read, kind, row, message):
    with pytest.raises(InputError, match=message):
        read([row], kind)


def test_blocks_hold_every_token_and_masks_are_split_80_10_10(read, tiny_model):
    rows = [*kinds.TEXTS * 400, {"text": " "}]
    data = read(rows, "mlm", tiny_model("roberta"), max_length=64)
    tokenizer, blocks = data.tokens.tokenizer, [each.encoded.sequences[0] for each in data.take(range(len(data)))]
    assert [t for block in blocks for t in block.ids] == [t for row in rows[:-1] for t in tokenizer.encode(row["text"])]
    assert {len(block.ids) for block in blocks[:-1]} == {64}

    fates = Counter()
    for block, [masked] in zip(blocks, drawn(data), strict=True):
        assert masked.targets == list(itertools.compress(block.ids, masked.trained))
        for was, now, chosen in zip(block.ids, masked.ids, masked.trained, strict=True):
            assert (chosen or was == now) and not (chosen and was in tokenizer.all_special_ids)
            fate = "mask" if now == tokenizer.mask_token_id else "kept" if now == was else "other"
            fates[fate if chosen else "left"] += was not in tokenizer.all_special_ids
    chosen = fates.total() - fates["left"]
    assert chosen / fates.total() == pytest.approx(0.15, abs=0.006)
    assert [fates[name] / chosen for name in ("mask", "other", "kept")] == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    assert drawn(data) == drawn(data) != drawn(data, epoch=1)


def test_a_batch_that_draws_no_mask_is_given_one(read, tiny_model):
    data = read([{"sentence": "twelve miles"}], "mlm", tiny_model("bert"), {"mlm": {"line_by_line": True}})
    assert min(sum(drawn(data, epoch)[0][0].trained) for epoch in range(100)) == 1


def test_a_share_of_the_rows_is_held_out(tmp_path):
    path = str(write_jsonl(tmp_path / "rows.jsonl", [{"text": str(i)} for i in range(40)]))
    settings = make_settings(kind="pretrain", data={"train": path, "eval_share": 0.05})
    held_out, train = (open_data(settings, part) for part in ("eval", "train"))
    assert [[rows[i]["text"] for i in range(len(rows))] for rows in (held_out, train)] == [
        ["0", "1"],
        [*map(str, range(2, 40))],
    ]
    assert train.where(0).endswith("line 3")
    small = str(write_jsonl(tmp_path / "small.jsonl", [{"text": text} for text in "abc"]))
    mixed = make_settings(data={"train": [{"path": each, "weight": 1} for each in (path, small)], "eval_share": 0.05})
    held_out, train = (
        {rows[i]["text"] for i in range(len(rows))} for rows in (open_data(mixed, p) for p in ("eval", "train"))
    )
    assert held_out == {"0", "1", "a"} and len(train - held_out) == len(train) == 40
    with pytest.raises(InputError, match="would leave none"):
        open_data(settings.replace("data", eval_share=0.999), "train")
