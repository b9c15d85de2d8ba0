"""Checks a history against the guarantees, from what the services saw. `audit` checks the run's own records.

G1. The learner gets a step only once it is logged, and always with the same batch and rate. Steps are logged and
    committed one by one. Only committed weights are synced or saved. The export is the hash chain of those batches,
    and samples/ holds the same batches.
G2. Every replay gives the weights of that chain. No prompt of a logged batch is sampled again.
G3. Completions that reached an orchestrator are never asked for again, nor are scores by a later orchestrator.
    No service works for an older term after a newer.
G4. Each epoch trains or skips every row once, in whole groups. Only a tied group or the bad row is skipped.
G5. Every trained token was sampled for its row, by weights within `max_staleness`.
G6. Every token, trained or not, was sampled with the committed weights of its step.
G7. A step's rewards are those that a service gave under the one version that it records, and its advantages follow
    from them. That version is the one that the user was promised, and a rollback brings back the one before.
G8. The ledger's newest checkpoint never goes back, a learner had written it whole, and every load is from it.
"""

import json
import math
import statistics
from collections import Counter

import pyarrow.parquet as pq

from oarlock.records.run_folder import open_ledger
from oarlock.tools.audit.records import Breach
from tests.simulation.job import BATCH_SIZE, GROUP_SIZE
from tests.simulation.learner import START, next_weights, without_rounding
from tests.simulation.reward_changes import promised_versions

_STORING_S = 0.2


def _require(holds, guarantee, problem):
    if not holds:
        raise Breach(guarantee, problem)


class Checks:
    """For a job that has finished."""

    def __init__(self, world):
        self._history, self._schedule, self._folder = world.history, world.schedule, world.folder
        self._batches = {event.step: event for event in reversed(self._history.of("batch"))}  # As first sent.
        self._steps = range(1, world.schedule.steps + 1)
        _require(sorted(self._batches) == list(self._steps), "G1", f"the learner got steps {sorted(self._batches)}.")
        self._weights = [START]
        for step in self._steps:
            self._weights.append(next_weights(self._weights[-1], self._batches[step].lr, self._batches[step].examples))
        self._sampled = {token: event for event in self._history.of("sampled") for token in event.tokens}
        columns = ["row", "completion_ids", "advantage", "reward"]
        self._samples = {
            step: sorted(
                pq.ParquetFile(self._folder.samples(step)).read([*columns, "group"], use_threads=False).to_pylist(),
                key=lambda sample: sample["group"],
            )
            for step in self._steps
        }
        with open_ledger(self._folder) as db:
            rows = db.execute("SELECT step, skipped, metrics FROM steps").fetchall()
        self._skipped = {step: json.loads(skipped) for step, skipped, _ in rows}
        self._versions = {step: json.loads(metrics)["reward_version"] for step, _, metrics in rows}

    def run(self):
        """Raises the first breach."""
        for check in (self.g1, self.g2, self.g3, self.g4, self.g5, self.g6, self.g7, self.g8):
            check()

    def _with_ledger(self, *kinds):
        """Yields events, each with the ledger's state just before it."""
        ledger = None
        for event in self._history.of("transaction", *kinds):
            if event.what in kinds and ledger:
                yield event, ledger
            if event.what == "transaction":
                ledger = event

    def g1(self):
        for event, ledger in self._with_ledger("batch"):
            first = self._batches[event.step]
            _require(event.step <= ledger.logged, "G1", f"step {event.step} was sent before it was logged.")
            _require((event.lr, event.examples) == (first.lr, first.examples), "G1", f"step {event.step} changed.")
        for after, before in self._with_ledger("transaction"):
            progress = after.logged - before.logged, after.committed - before.committed
            in_order = progress in ((0, 0), (1, 0), (0, 1)) and after.logged - after.committed <= 1
            _require(in_order, "G1", f"the ledger went from {before} to {after}.")
        for event, ledger in self._with_ledger("sent ReceiveWeights", "sent Save", "sent Export"):
            _require(event.step <= ledger.committed, "G1", f"{event.what} for step {event.step}, before its commit.")
        for step, samples in self._samples.items():
            stored = [(each["row"], tuple(each["completion_ids"]), each["advantage"]) for each in samples]
            _require(stored == self._batches[step].examples, "G1", f"samples/ has another batch for step {step}.")
        exported = without_rounding((self._folder.model / "weights").read_text())
        _require(exported == self._weights[-1], "G1", "the export is not the result of each step, once and in order.")

    def g2(self):
        for event in self._history.of("loaded", "updated"):
            is_same = without_rounding(event.weights) == self._weights[event.step]
            _require(is_same, "G2", f"{event.who} came to other weights at step {event.step}.")
        step_of = {self._sampled[tokens[0]].seeds: step for step, _, tokens, _ in self._examples()}
        for event, ledger in self._with_ledger("sent Generate"):
            step = step_of.get(event.seeds, math.inf)
            _require(step > ledger.logged, "G2", f"a prompt of step {step} was sampled again after it was logged.")

    def g3(self):
        groups, scores, terms = set(), {}, Counter()
        last_seen = {event.who: event.at for event in self._history.events}

        def had_time_to_store(event):
            """A group waits for its weights' verification to reach the ledger, and a large reply for a thread.

            A kill at the very instant of a reply can come before its write.
            """
            waits_s = _STORING_S * ((event.what == "received Generate") + 2 * self._schedule.is_large)
            return last_seen[event.who] - event.at > waits_s

        for event in self._history.of("sent Generate", "received Generate"):
            if event.what == "received Generate":
                groups.update([(event.seeds, event.min_version)] * had_time_to_store(event))
            else:
                _require((event.seeds, event.min_version) not in groups, "G3", f"{event.who} asked for a group again.")
        for event, ledger in self._with_ledger("sent Score", "received Score"):
            request = event.version, event.step, event.group
            if event.what == "received Score":
                if had_time_to_store(event):
                    scores.setdefault(request, event.who)
            elif event.step > ledger.committed:  # A new reward is also tried on the groups of committed steps.
                _require(scores.get(request, event.who) == event.who, "G3", f"{event.who} asked for scores again.")
        for event in self._history.of("serves"):
            _require(event.term >= terms[event.who], "G3", f"{event.who} went back to term {event.term}.")
            terms[event.who] = event.term

    def g4(self):
        schedule, left = self._schedule, set()
        tied = {
            self._sampled[min(event.scores)].row
            for event in self._history.of("scored")
            if event.scores and min(event.scores) in self._sampled and len(set(event.scores.values())) == 1
        }
        for step in self._steps:
            trained, skipped = Counter(row for row, _, _ in self._batches[step].examples), self._skipped[step]
            _require(set(trained.values()) <= {GROUP_SIZE}, "G4", f"step {step} has a group that is not whole.")
            excused = {schedule.bad_row} | (tied if schedule.replace_tied else set())
            _require(set(skipped) <= excused, "G4", f"step {step} skipped {skipped} for no cause.")
            left, taken = left or set(range(schedule.rows)), [*trained, *skipped]
            _require(Counter(taken) <= Counter(left), "G4", f"step {step} took {taken}, and {left} were left.")
            _require(len(taken) >= min(BATCH_SIZE, len(left)), "G4", f"step {step} ended its epoch early.")
            left -= set(taken)

    def _examples(self):
        return [(step, *example) for step in self._steps for example in self._batches[step].examples]

    def g5(self):
        for step, row, tokens, _ in self._examples():
            for sampled in map(self._sampled.get, tokens):
                _require(sampled and sampled.row == row, "G5", f"step {step} has a token not sampled for row {row}.")
                age = step - 1 - sampled.step
                _require(0 <= age <= self._schedule.max_staleness, "G5", f"step {step} has a token {age} steps old.")

    def g6(self):
        for event, ledger in self._with_ledger("sampled"):
            is_committed = (
                event.step <= ledger.committed and without_rounding(event.weights) == self._weights[event.step]
            )
            _require(is_committed, "G6", f"{event.who} sampled with weights that are not step {event.step}'s.")

    def g7(self):
        given = {(event.version, *item) for event in self._history.of("scored") for item in event.scores.items()}
        for step, samples in self._samples.items():
            version, promised = self._versions[step], promised_versions(self._history, step)
            _require(version in promised, "G7", f"step {step} used the reward {version}, in place of {promised}.")
            for sample in samples:
                reward = sample["reward"]
                was_given = reward is None or (version, sample["completion_ids"][0], reward) in given
                _require(was_given, "G7", f"step {step} has a score that the reward {version} never gave.")
                group = [each["reward"] for each in samples if each["row"] == sample["row"]]
                follows = math.isclose(sample["advantage"], _advantage(reward, group), abs_tol=1e-4)
                _require(follows, "G7", f"step {step} has an advantage that its rewards {group} do not give.")

    def g8(self):
        written = {0}
        for event, ledger in self._with_ledger("wrote", "transaction", "sent Load"):
            if event.what == "wrote":
                written.add(event.step)
            elif event.what == "sent Load":
                _require(event.step == ledger.checkpoint, "G8", f"step {event.step} was loaded, and not the newest.")
            else:
                _require(event.checkpoint >= ledger.checkpoint, "G8", f"checkpoint {ledger.checkpoint} was given up.")
                _require(event.checkpoint in written, "G8", f"checkpoint {event.checkpoint} was listed too early.")


def _advantage(reward, group):
    scores = [each for each in group if each is not None]
    if reward is None or len(set(scores)) < 2:
        return 0
    return (reward - statistics.fmean(scores)) / statistics.stdev(scores)
