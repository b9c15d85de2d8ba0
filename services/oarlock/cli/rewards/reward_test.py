"""`oarlock reward test`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oarlock.cli.options import RewardOptions, RewardSpec
from oarlock.cli.rewards.comparison import describe_comparison
from oarlock.cli.tables import one_line
from oarlock.jobs.job_file import build_reward, read_tree
from oarlock.jobs.locations import model_location
from oarlock.launch.roles import require_libraries
from oarlock.records.agreement import Agreement, Pair
from oarlock.records.run_folder import RunFolder
from oarlock_common.config.settings import JobSettings
from oarlock_common.process.environment import work_without_torch
from oarlock_protos.v1.reward_pb2 import Verdict

if TYPE_CHECKING:
    from oarlock.tools.reward_test.cases import Case


def test(
    spec: RewardSpec,
    source: Annotated[Path, typer.Argument(metavar="FILE_OR_RUN", help="Rows with a `completion`, or a run folder.")],
    options: RewardOptions = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each row.")] = False,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Of a run, only the last N steps.")] = None,
    model: Annotated[str | None, typer.Option(help="Whose tokenizer gives the tokens and the chat format.")] = None,
    timeout_s: Annotated[float | None, typer.Option(min=0.001, help="A worker's time for one row.")] = None,
) -> None:
    """Try a reward on a file's completions, or rescore a run's samples and compare. Exits 1 if none gets a score."""
    require_libraries("orchestrator")
    work_without_torch()
    from oarlock.tools.reward_test import cases
    from oarlock.tools.reward_test.run import Setting, score_cases

    reward = build_reward(spec, options or [])
    run = RunFolder(source)
    reward = reward.model_copy(update={"timeout_s": timeout_s or reward.timeout_s})
    model = model and model_location(model)
    if is_run := run.ledger.is_file() and run.job_file.is_file():
        job = JobSettings.model_validate(read_tree(run.job_file))
        setting = Setting(model or job.model, True, job.hub, job.max_sampled_tokens, job.train.steps or 1)
        found = cases.from_run(run, last)
    else:
        setting = Setting(model)
        found = cases.from_file(source)
    printer = _Printer(as_json, is_run)
    asyncio.run(score_cases(reward, found, setting, printer.loaded, printer.group))
    raise typer.Exit(printer.finish())


class _Printer:
    def __init__(self, as_json: bool, is_run: bool) -> None:
        self._as_json = as_json
        self._is_run = is_run
        self._agreement = Agreement()
        self._rows = 0
        self._scored = 0
        self._total = 0.0

    def loaded(self, version: str, description: str) -> None:
        print(f"Reward {version} ({description})", file=sys.stderr)

    def group(self, cases: "list[Case]", verdicts: list[Verdict]) -> None:
        pairs = []
        for case, verdict in zip(cases, verdicts, strict=True):
            score = verdict.score if verdict.HasField("score") else None
            parts = dict(sorted(verdict.extras.items()))
            self._rows = self._rows + 1
            self._scored = self._scored + (score is not None)
            self._total += score or 0
            pairs.append(
                Pair(case.step, case.row, case.prompt, case.sample.completion, case.reward, score, verdict.error)
            )
            if self._as_json:
                stored = {"step": case.step, "row": case.row, "reward": case.reward} if self._is_run else {}
                print(
                    json.dumps(
                        {
                            "score": score,
                            "error": verdict.error or None,
                            **({"parts": parts} if parts else {}),
                            **stored,
                        }
                    )
                )
            elif not self._is_run:
                shown = f"no score: {verdict.error}" if score is None else f"{score:g}"
                print(one_line(f"{case.where}: {shown}" + "".join(f"  {k}={v:g}" for k, v in parts.items())))
        if self._is_run:
            self._agreement.add_group(pairs)

    def finish(self) -> int:
        mean = f", with a mean of {self._total / self._scored:.4g}" if self._scored else ""
        print(f"{self._scored} of {self._rows} scored{mean}.", file=sys.stderr)
        if self._is_run:
            print(describe_comparison(self._agreement.report()), file=sys.stderr if self._as_json else sys.stdout)
        return int(not self._scored)
