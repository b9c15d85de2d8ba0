"""The calling conventions (contracts) of custom reward functions: Oarlock's, TRL's, veRL's and OpenRLHF's."""

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from oarlock_common.errors import InputError
from oarlock_protos.v1.reward_pb2 import Verdict
from oarlock_reward import results
from oarlock_reward.samples import Sample
from oarlock_reward.user_code import Signature


@dataclass
class Call:
    keywords: Mapping[str, Any]
    read: Callable[[Any], list[Verdict]]  # Turns the function's result into a score (`Verdict`) per sample.
    positional: Sequence[Any] = field(default_factory=list)


class Contract:
    """A calling convention: how to build a reward function's arguments and read its result."""

    title: ClassVar[str]
    whole_groups: ClassVar[bool] = False  # If true, a call scores a whole group; otherwise one sample.
    needs_query: ClassVar[bool] = False

    def __init__(self, signature: Signature, columns: Sequence[str]) -> None:
        self._signature = signature
        self._columns = columns

    def check(self, options: Sequence[str]) -> None:
        """Raises InputError if the function's signature cannot be satisfied."""
        raise NotImplementedError

    def prepare(self, samples: list[Sample]) -> Call:
        raise NotImplementedError


class Own(Contract):
    """Oarlock's convention: one call per sample, with `completion` and the row's columns as keyword arguments."""

    title = "Oarlock's"
    # Passed only if the function names them and the row has no such column. `cut_off` means truncated.
    ON_REQUEST: ClassVar[dict[str, Callable[[Sample], Any]]] = {
        "completion_ids": lambda sample: list(sample.sent.completion_ids),
        "cut_off": lambda sample: sample.sent.cut_off,
        "data_source": lambda sample: sample.sent.data_source,
        "turns": lambda sample: sample.turns,
    }

    def check(self, options: Sequence[str]) -> None:
        self._signature.require(["completion", *self._columns, *self.ON_REQUEST], options)

    def prepare(self, samples: list[Sample]) -> Call:
        [sample] = samples
        named = {name: get(sample) for name, get in self.ON_REQUEST.items() if name in self._signature.names}
        return Call({**named, **sample.row, "completion": sample.completion}, lambda r: [results.one_verdict(r)])


class Verl(Contract):
    title = "veRL's"
    NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")

    def check(self, options: Sequence[str]) -> None:
        self._signature.require(self.NAMES, options)
        if {"ground_truth", "ground_truths"} & {*self._signature.required} and "answer" not in self._columns:
            raise InputError("It needs a ground truth, but the data has none. Set data.answer_key.")

    def prepare(self, samples: list[Sample]) -> Call:
        return Call(dict(zip(self.NAMES, self._values(samples[0]), strict=True)), lambda r: [results.one_verdict(r)])

    def _values(self, sample: Sample) -> tuple[Any, ...]:
        rule = sample.row.get("reward_model")
        extra = sample.row.get("extra_info") or {}
        truth = rule["ground_truth"] if isinstance(rule, dict) and "ground_truth" in rule else sample.row.get("answer")
        if isinstance(extra, dict):  # veRL counts the prompt as a turn.
            extra |= {"num_turns": len(sample.turns) + 1, "rollout_reward_scores": {}}
        return sample.sent.data_source, sample.transcript, truth, extra


class VerlBatch(Verl):
    title = "veRL's batch"
    whole_groups = True
    NAMES = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

    def prepare(self, samples: list[Sample]) -> Call:
        lists = map(list, zip(*map(self._values, samples), strict=True))
        return Call(
            dict(zip(self.NAMES, lists, strict=True)),
            lambda result: [results.one_verdict(each) for each in results.one_each(result, len(samples))],
        )


class Trl(Contract):
    title = "TRL's"
    whole_groups = True
    NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    def check(self, options: Sequence[str]) -> None:
        self._signature.require([*self.NAMES, *(name for name in self._columns if name != "prompt")], options)

    def prepare(self, samples: list[Sample]) -> Call:
        request = samples[0].request
        logged = list[tuple[str, Sequence[Any]]]()
        columns = {*self._columns, *samples[0].row} - {"prompt", "completion"}

        def read(result: Any) -> list[Verdict]:
            verdicts = [_trl_verdict(each) for each in results.one_each(result, len(samples))]
            for index, verdict in enumerate(verdicts):
                verdict.extras.update(
                    results.numeric_metrics({k: v[index] for k, v in logged if len(v) == len(samples)})
                )
            return verdicts

        keywords = {
            **{name: [sample.row.get(name) for sample in samples] for name in columns},
            "prompts": [sample.row.get("prompt") for sample in samples],
            "completions": [s.turns if isinstance(s.row.get("prompt"), list) else s.transcript for s in samples],
            "completion_ids": [list(sample.sent.completion_ids) for sample in samples],
            "trainer_state": types.SimpleNamespace(global_step=request.step, max_steps=request.last_step),
            "log_extra": lambda column, values: logged.append((column, list(values))),
            "log_metric": lambda name, value: logged.append((name, [value] * len(samples))),
        }
        return Call(keywords, read)


def _trl_verdict(result: Any) -> Verdict:
    return Verdict(abstained=True, error="returned None") if result is None else results.number_verdict(result)


class OpenRlhf(Contract):
    title = "OpenRLHF's"
    needs_query = True

    @property
    def _count(self) -> int:
        """The number of positional arguments to pass. The oldest OpenRLHF functions take no labels."""
        return 3 if self._signature.takes_any_position else min(3, len(self._signature.positional))

    def check(self, options: Sequence[str]) -> None:
        self._signature.require(("queries", "prompts", "labels"), options, by_position=self._count)

    def prepare(self, samples: list[Sample]) -> Call:
        [sample] = samples
        lists = [[sample.sent.query], [sample.sent.rendered_prompt], [sample.row.get("answer")]]
        return Call({}, lambda result: results.openrlhf_verdicts(result, 1), lists[: self._count])


CONTRACTS = {"oarlock": Own, "trl": Trl, "verl": Verl, "verl-batch": VerlBatch, "openrlhf": OpenRlhf}


def detect(signature: Signature, function_name: str, columns: Sequence[str]) -> type[Contract]:
    """Infers a reward function's calling convention from its signature.

    The name of the completion argument decides. Failing that, the function names usual in veRL and OpenRLHF do.
    """
    names = set(signature.names)
    for argument, contract in (("completion", Own), ("completions", Trl), ("solution_str", Verl)):
        if argument in names:
            return contract
    if "solution_strs" in names:
        return VerlBatch
    if signature.positional[:1] == ["queries"]:
        return OpenRlhf
    if "completion_ids" in names and signature.takes_any_keyword and "prompt" not in names:
        return Trl
    if function_name == "compute_score" and not names & {"prompt", "answer"}:
        return Verl
    unknown = set(signature.required[:1]) - {*columns, *Own.ON_REQUEST, *Trl.NAMES}
    if function_name == "reward_func" and (signature.takes_any_position or (unknown and len(signature.positional) > 1)):
        return OpenRlhf
    return Trl if "prompts" in names else Own
