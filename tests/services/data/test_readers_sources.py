"""Folders, lists and mixtures."""

import json
from collections import Counter

import pytest

from oarlock.data.rows import open_data
from oarlock_common.errors import InputError
from tests.support.settings import make_settings

STRAYS = ["dataset_infos.json", "README.md", "LICENSE.txt", ".hidden.jsonl", ".git/a.json", "__MACOSX/train.jsonl"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path_factory.mktemp("cache")))


def read(train, part="train", seed=0, **data):
    return open_data(make_settings(seed=seed, data={"train": train, **data}), part)


def folder(top, names, rows=1):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("".join(json.dumps({"file": name, "n": n}) + "\n" for n in range(rows)))
    return str(top)


def files(rows):
    return [row["file"] for row in rows]


@pytest.mark.parametrize(
    "train, test, others",
    [
        (["train.jsonl"], ["test.jsonl"], ["dev.jsonl", "notes.txt", "stats.json"]),
        (["train/2.jsonl", "train/10.jsonl", "train/test_cases.jsonl"], ["test/a.jsonl"], []),
        (["gsm_Train1.jsonl"], ["gsmTestSet.json"], ["gsm_val.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/eval.jsonl"], ["data/train_gen-00000-of-00001.jsonl"]),
        (["contest.jsonl", "latest.jsonl"], ["testset.jsonl"], ["train_test.jsonl"]),
    ],
)
def test_a_folder_gives_only_the_files_of_the_split(tmp_path, train, test, others):
    path = folder(tmp_path, train + test + others + STRAYS)
    assert files(read(path)) == train
    assert files(read(path, "eval", eval=path)) == test


def test_files_that_name_no_split_are_not_both_trained_on_and_held_out(tmp_path):
    path = folder(tmp_path, ["a.jsonl"])
    assert files(read("/other.jsonl", "eval", eval=path)) == ["a.jsonl"]
    with pytest.raises(InputError, match=r"has no split 'test'\. Its splits are: train"):
        read(path, "eval", eval=path)


def test_files_that_may_have_been_meant_are_not_left_out_silently(tmp_path, caplog):
    assert files(read(folder(tmp_path, ["essays.jsonl", "unit_test_code.jsonl"]))) == ["essays.jsonl"]
    assert "left out of the split 'train': unit_test_code.jsonl" in caplog.text


def test_a_folder_does_not_take_the_configuration_of_a_hub_dataset(tmp_path):
    assert files(read("org/sums", "eval", eval=folder(tmp_path, ["a.jsonl"]), config="main")) == ["a.jsonl"]


def test_configuration_directory_and_split_in_a_folder(tmp_path):
    path = folder(tmp_path, ["en/train.jsonl", "en/hard.jsonl", "en/val.jsonl", "fr/train.jsonl"])
    assert files(read(path, config="fr")) == ["fr/train.jsonl"]
    assert files(read(path, directory="en/", train_split="hard")) == ["en/hard.jsonl"]
    assert files(read([{"path": path, "directory": "en", "split": "validation"}], directory="fr")) == ["en/val.jsonl"]


def card(pattern):
    return f"---\nconfigs:\n- config_name: main\n  data_files: '{pattern}'\n---\n# 数据集\n"


CARDS = {
    "bom": card("b.jsonl").encode("utf-8-sig"),
    "crlf": card("b.jsonl").replace("\n", "\r\n").encode(),
    "gbk": card("b.jsonl").encode("gbk"),
    "space after the dashes": card("b.jsonl").replace("---", "--- ").encode(),
}


@pytest.mark.parametrize("way", CARDS)
def test_a_dataset_card_chooses_the_files_however_it_was_saved(tmp_path, way):
    (tmp_path / "README.md").write_bytes(CARDS[way])
    assert files(read(folder(tmp_path, ["a.jsonl", "b.jsonl"]))) == ["b.jsonl"]


@pytest.mark.parametrize(
    "pattern, chosen",
    [
        ("en/*", ["en/a1.jsonl"]),
        ("en/**.jsonl", ["en/a1.jsonl", "en/old/a2.jsonl"]),
        ("**/a[1-2].jsonl", ["en/a1.jsonl", "en/old/a2.jsonl"]),
        ("a[1,2].jsonl", ["a[1,2].jsonl"]),
    ],
)
def test_globs_in_a_dataset_card(tmp_path, pattern, chosen):
    (tmp_path / "README.md").write_bytes(card(pattern).encode())
    assert files(read(folder(tmp_path, ["a[1,2].jsonl", "en/a1.jsonl", "en/old/a2.jsonl"]))) == chosen


@pytest.mark.parametrize(
    "names, message",
    [(STRAYS, "has no data files"), (["test.jsonl"], "has no split 'train'"), (["a.json", "a.jsonl"], "several forms")],
)
def test_a_folder_that_is_unclear_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read(folder(tmp_path, names))


def test_save_to_disk_folders(tmp_path):
    import datasets

    rows = [{"messages": [{"role": "user", "content": str(n)}]} for n in range(5)]
    splits = {"train": datasets.Dataset.from_list(rows[:4]), "test": datasets.Dataset.from_list(rows[4:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"more": 1})
    assert list(read(str(tmp_path))) == list(read(str(tmp_path / "train"))) == rows[:4]
    assert list(read(str(tmp_path), "eval", eval=str(tmp_path))) == rows[4:]


def test_a_list_without_weights_is_joined_end_to_end(tmp_path):
    a, b = folder(tmp_path / "a", ["1.jsonl", "2.jsonl"], rows=2), folder(tmp_path / "b", ["3.jsonl"], rows=2)
    rows = read([{"path": a, "limit": 3}, b])
    assert files(rows) == ["1.jsonl", "1.jsonl", "2.jsonl", "3.jsonl", "3.jsonl"]
    assert [rows.source(index) for index in range(5)] == [a, a, a, b, b]
    assert rows.where(4) == f"{b}/3.jsonl, line 2"
    assert rows.fingerprint != read([a, b]).fingerprint


def test_a_mixture_has_every_row_and_is_in_proportion_throughout(tmp_path):
    sizes, weights = {"a": 100, "b": 7, "c": 25}, {"a": 0.5, "b": 0.3, "c": 0.2}
    sources = [{"path": folder(tmp_path / n, [f"{n}.jsonl"], sizes[n]), "weight": weights[n]} for n in sizes]
    rows, seen = read(sources), Counter()
    for index, row in enumerate(rows):
        seen[row["file"][0]] += 1
        assert rows.source(index) == str(tmp_path / row["file"][0])
        assert all(abs(seen[name] - weight * (index + 1)) <= 1 for name, weight in weights.items())
    assert seen == {"a": 100, "b": 60, "c": 40}
    for name, times in {"a": {1}, "b": {8, 9}, "c": {1, 2}}.items():
        repeats = Counter(row["n"] for row in rows if row["file"][0] == name)
        assert (len(repeats), set(repeats.values())) == (sizes[name], times)
    assert list(read(sources)) == list(rows) != list(read(sources, seed=1))
    assert read(sources).fingerprint == rows.fingerprint != read(sources, seed=1).fingerprint


@pytest.mark.parametrize("weight, message", [(None, "has no weight"), (1e-9, "Make the weights more even")])
def test_bad_weights_are_refused(tmp_path, weight, message):
    path = folder(tmp_path, ["a.jsonl"])
    with pytest.raises(InputError, match=message):
        read([{"path": path, "weight": 1}, {"path": path, "weight": weight}])
