import json

import pytest
import typer
from typer.testing import CliRunner

from oarlock.cli.models import likelihood
from oarlock_common.errors import InputError

FILES = {
    "n-best": "a-1 the cat sad\r\na-2 the cat sat\r\na-3\r\n\r\nb-x-1\tgood day\r\n",
    "scores": "a-1 tensor(-1.0)\na-2 -2\na-3 -50\nb-x-1 0\n",
    "reference": "a the cat sat\nb-x good night\nc lost\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command, with a model that likes a cat to sit."""
    monkeypatch.chdir(tmp_path)
    scored = lambda _, texts, *a, **k: [(-len(t.split()) - 4 * ("sad" in t), len(t.split())) for t in texts]  # noqa: E731
    monkeypatch.setattr(likelihood, "score_texts", scored)
    (app := typer.Typer()).command()(likelihood.likelihood)

    def run_command(*arguments, **files):
        for name, text in (FILES | files).items():
            (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
        return CliRunner().invoke(app, ["model", "n-best", *arguments], catch_exceptions=False)

    return run_command


def test_the_best_weight_chooses_and_every_references_words_count(run):
    result = run("--scores", "scores", "--reference", "reference", "--weight", "0.1", "--weight", "0.5")
    assert result.stdout == "a the cat sat\nb-x good day\n"
    assert result.stderr.splitlines()[1:] == [
        "weight 0: WER 50.00%",
        "weight 0.1: WER 50.00%",
        "weight 0.5: WER 33.33%",
    ]
    assert run("--scores", "scores", "--costs").stdout.startswith("a \n")


def test_chinese_is_judged_by_characters_whatever_its_spaces(run):
    files = {"n-best": "u-1 今天 天汽 很好\n", "reference": "u 今天天气很好\n"}
    *rows, summary = map(json.loads, run("--reference", "reference", "--json", **files).stdout.splitlines())
    assert (rows[0]["chosen"], summary["unit"], summary["error_rate"]) == (True, "char", pytest.approx(1 / 6))


def test_every_line_gets_a_result(run):
    rows = list(map(json.loads, run("--json", **{"n-best": "one two\n\nthree"}).stdout.splitlines()))
    assert [(row["text"], row["tokens"], row["perplexity"] is None) for row in rows] == [
        ("one two", 2, False),
        ("", 0, True),
        ("three", 1, False),
    ]
    assert run("--ids").stdout.splitlines()[2] == "a-3\t0.0000\t0\t-\t"


@pytest.mark.parametrize(
    "files, message",
    [
        ({"scores": "a-1 1\n"}, "no score for 'a-2'"),
        ({"scores": "a-1 high\n"}, "an id and a number"),
        ({"reference": "a x\n"}, "no line for the utterance 'b-x'"),
        ({"n-best": "a x\na y\n"}, "the id 'a' twice"),
    ],
)
def test_files_that_do_not_match_are_refused(run, files, message):
    with pytest.raises(InputError, match=message):
        run("--scores", "scores", "--reference", "reference", **files)
