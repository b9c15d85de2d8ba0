"""`oarlock reward test`, and the comparison of two rewards."""

import json
import statistics

import pytest

from oarlock.records.agreement import Agreement, Pair
from tests.support.jobs import write_jsonl


def lines(command):
    return [json.loads(line) for line in command.stdout.splitlines()]


@pytest.mark.slow
def test_a_file_gets_a_line_for_each_row(job):
    rows = [{"prompt": "1+1?", "completion": c, "answer": a} for c, a in [("2", "2"), ("3", "2"), ("2", "two")]]
    write_jsonl(job.folder / "rows.jsonl", rows)
    command = job.command("reward", "test", "gsm8k", "rows.jsonl", "--json").finish()
    assert lines(command)[:2] == [{"score": 1, "error": None}, {"score": 0, "error": None}]
    assert lines(command)[2]["score"] is None and "no number" in lines(command)[2]["error"]
    assert "2 of 3 scored, with a mean of 0.5" in command.stderr and command.descendants() == []


@pytest.mark.slow
def test_files_as_people_save_them_and_mistakes(job):
    (job.folder / "rows.csv").write_bytes(
        "Question;Completion;Answer\r\nWho?;007;007\r\nWho?;7;007\r\n".encode("utf-16")
    )
    (job.folder / "noisy.py").write_text(
        "def f(completions, **kw):\n    print('hi')\n    return list(map(len, completions))"
    )

    def test(*arguments, status=0):
        return job.command("reward", "test", *arguments).finish(status)

    assert [line.rpartition(": ")[2] for line in test("exact", "rows.csv").stdout.splitlines()] == ["1", "0"]
    assert [line["score"] for line in lines(test("noisy.py:f", "rows.csv", "--json"))] == [3, 1]
    assert "pass --model" in test("length", "rows.csv", status=1).stdout
    assert "there is no `completion`; the row has prompt, answer" in test("gsm8k", "train.jsonl", status=2).stderr
    assert "has no function 'g'" in test("noisy.py:g", "rows.csv", status=2).stderr


@pytest.mark.long
@pytest.mark.slow
def test_a_runs_samples_are_scored_again_as_the_job_would(job, http_server):
    job.run()
    same = job.command("reward", "test", "reward.py:score", "run", "--json").finish()
    assert len(lines(same)) == 40 and all(line["score"] == line["reward"] for line in lines(same))
    assert "100.0%" in same.stderr and "disagreements" not in same.stderr

    http_server.answer = lambda body: {"rewards": [int(label) for label in body["labels"]]}
    other = job.command("reward", "test", http_server.url, "run", "--last", "1").finish()
    worst = max(job.samples(3), key=lambda sample: json.loads(sample["arguments"])["answer"].zfill(2))
    assert f"The largest disagreements:\nstep 3, row {worst['row']}: " in other.stdout and "\x1b" not in other.stdout
    assert all(query.startswith("<s>[user]What is") for r in http_server.requests for query in r["body"]["query"])


def test_agreement_adds_up_over_groups():
    groups = [[(0, 0), (1, 1), (1, 0.5), (None, 1)], [(0, 3), (1, 1), (1, None)]]
    total = Agreement()
    for row, group in enumerate(groups):
        total.add_group([Pair(1, row, "p", "c", a, b, "down" * (b is None)) for a, b in group])
    report, both = total.report(), [pair for group in groups for pair in group if None not in pair]
    assert (report["samples"], report["no_verdict"], report["first_error"]) == (7, 1, "down")
    assert (report["agreement"], report["mean_gap"]) == (3 / 5, 3.5 / 5)
    assert report["correlation"] == pytest.approx(statistics.correlation(*zip(*both, strict=True)))
    assert (report["ranked_alike"], report["reversed"]) == (2 / 4, 1 / 4)
    assert [each["candidate"] for each in report["largest"]] == [3, 0.5]

    flat = Agreement()
    flat.add_group([Pair(1, 0, "p", "c", 0.1, b) for b in (1, 2, 3)])
    assert flat.report()["correlation"] is None and Agreement().report()["agreement"] is None
