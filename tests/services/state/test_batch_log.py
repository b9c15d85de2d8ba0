"""However a batch is written and sent, the log and the learner get the plain examples."""

import asyncio
import random

import pyarrow.parquet as pq
import pytest

from oarlock.state import samples as sample_files
from oarlock.state.batch_log import FOR_THE_LEARNER, BatchLog, Sample
from oarlock_common.errors import InputError
from oarlock_common.formats import packed_tokens
from oarlock_common.formats.packed_tokens import PACKED_FIELDS, examples_in, packed_chunks
from oarlock_common.formats.runs import Runs
from oarlock_learner.service.shared_batch import SharedBatch, examples_of, for_another_machine
from oarlock_protos.v1.learner_pb2 import Example, StepChunk, StepHeader


@pytest.fixture(autouse=True)
def many_row_groups_and_chunks(monkeypatch):
    monkeypatch.setattr(sample_files, "ROW_GROUP_TOKENS", 100)
    monkeypatch.setattr(sample_files, "_ROWS_READ_AT_ONCE", 5)
    monkeypatch.setattr(packed_tokens, "CHUNK_BYTES", 500)


def random_group(number, rng):
    def numbers(count, top=200_000):
        return [rng.randrange(top) for _ in range(count)]

    prompt, samples = numbers(rng.randint(1, 9)), []
    for _ in range(rng.randint(1, 4)):
        length = rng.randint(0, 30)
        optional = {
            "trained": [bool(each) for each in numbers(length, 2)],
            "sampler_logprobs": [-rng.random() for _ in range(length)],
            "versions": [(-1, 2**40, 7)[each] for each in sorted(numbers(length, 3))],
            "advantage": rng.gauss(0, 1),
            "no_verdict": True,
            "side": "chosen",
            "margin": 0.1,
            "targets": numbers(3),
            "labels": [0.3, 1.0],
            "media": [{"hash": "cat", "start": 0, "length": 1}],
            "completion": rng.choice(["naïve ✅", "naïve ✅".encode()]),
        }
        given = {name: value for name, value in optional.items() if rng.random() < 0.6}
        own_prompt = rng.choice([prompt, prompt, list(prompt), numbers(len(prompt))])
        samples.append(Sample(number, 0, number, own_prompt, numbers(length), False, **given))
    return samples


def random_groups(seed):
    rng = random.Random(seed)
    return [random_group(number, rng) for number in range(20)]


def joined(groups):
    return [sample for group in groups for sample in group]


def plain(examples):
    values = ({name: getattr(each, name) for name in FOR_THE_LEARNER} for each in examples)
    return [Example(**each | {name: list(each[name]) for name in PACKED_FIELDS}) for each in values]


async def streamed(chunks):
    for chunk in chunks:
        yield StepChunk.FromString(chunk.SerializeToString())


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_on_any_machine_reads_what_was_sent(seed):
    samples = joined(random_groups(seed))
    first = asyncio.run(SharedBatch.receive(streamed(packed_chunks(StepHeader(step=3), samples))))
    second = asyncio.run(SharedBatch.receive(streamed(for_another_machine(first.chunks))))
    for batch in (first, second):
        assert batch.header.step == 3 and len(batch.chunks) > 3 and not any(chunk.tokens for chunk in batch.chunks)
        assert plain(examples_of(batch.chunks)) == [sample.example() for sample in samples]


def test_tokens_that_are_not_in_their_chunk_are_refused():
    [chunk] = packed_chunks(StepHeader(), [Sample(0, 0, 0, [1], [2, 3], False)])
    with pytest.raises(InputError, match="end at byte 12, but its chunk has 8"):
        examples_in(chunk, memoryview(chunk.tokens[:8]))


@pytest.mark.parametrize("change", ["none", "a group is scored again", "a group is left out", "the disk was full"])
def test_the_log_has_exactly_the_batch_whatever_was_written_ahead(tmp_path, change, monkeypatch):
    log, groups = BatchLog(tmp_path), random_groups(0)
    for group in random.Random(0).sample(groups[:15], 15):
        with monkeypatch.context() as patched:
            if change == "the disk was full" and group is groups[3]:
                patched.setattr(sample_files.SampleWriter, "add", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
            log.write_ahead(1, group)
    if change == "a group is scored again":
        groups[3] = random_group(3, random.Random(9))
    elif change == "a group is left out":
        del groups[3]
    digest = log.write(1, samples := joined(groups))

    expected, rows = [sample.example() for sample in samples], pq.read_table(log.path(1)).to_pylist()
    assert plain(log.read(1, digest)) == expected
    in_order = sorted(rows, key=lambda row: row["group"])
    assert [Example(**{name: row[name] for name in FOR_THE_LEARNER}) for row in in_order] == expected
    assert {row["completion"] for row in rows} == {None, "naïve ✅"}
    assert (rows == in_order) == change.startswith("a group")  # Otherwise the draft was used.
    assert list(tmp_path.iterdir()) == [log.path(1)]


def test_a_draft_that_a_crash_left_is_removed(tmp_path):
    BatchLog(tmp_path).write_ahead(7, joined(random_groups(0)))
    BatchLog(tmp_path).discard_drafts()
    assert list(tmp_path.iterdir()) == []


def test_runs_are_the_sequence_that_they_encode():
    values = [3, 3, -1, 4, 4, 4, 3]
    runs = Runs.of(values[:4]) + Runs.of([]) + Runs.of(values[4:])
    assert (list(runs), len(runs), runs[2], runs[1:4], runs.count(3)) == (values, 7, -1, values[1:4], 3)
