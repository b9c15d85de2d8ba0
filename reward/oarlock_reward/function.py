"""Loads a reward function, calls it with the arguments that it names, and reads what it returns."""

import asyncio
import inspect
import numbers
import sys
import traceback
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from oarlock_common.errors import InputError
from oarlock_protos.v1.reward_pb2 import Scorer, Verdict
from oarlock_reward.scorers import BUILT_IN


class RewardFunction:
    def __init__(self, scorer: Scorer, argument_names: Collection[str]) -> None:
        self._scorer = scorer
        self._function = _from_source(scorer) if scorer.path else _built_in(scorer.name)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._names = {p.name for p in named}
        offered = ["completion", *argument_names]
        for parameter in named:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(f"The reward {scorer.name} is called by keyword: remove the `/` from its signature.")
            if parameter.default is parameter.empty and parameter.name not in offered:
                fix = "Set data.answer_key." if parameter.name == "answer" else "Rename it, or add such a column."
                raise InputError(
                    f"The reward {scorer.name} needs `{parameter.name}`, but the data offers only "
                    f"{', '.join(offered)}. {fix}"
                )

    def score(self, arguments: dict[str, Any]) -> Verdict:
        if not self._takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        try:
            result = self._function(**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except Exception as error:
            traceback.print_exc()
            return Verdict(error=f"{self._scorer.name} raised {_explain(error, self._scorer.path)}")
        return read_result(self._scorer.name, result)


def read_result(name: str, result: object) -> Verdict:
    """A number, a dict with a `score`, or None. Anything else is no verdict, never a guess."""
    extras = {}
    if isinstance(result, dict) and "score" in result:
        values = {str(key): _finite_number(value) for key, value in result.items() if key != "score"}
        extras = {key: value for key, value in values.items() if value is not None}
        result = result["score"]
    score = _finite_number(result)
    if score is None:
        expected = "" if result is None else ", not a finite number or a dict with one under 'score'"
        return Verdict(error=f"{name} returned {result!r:.80}{expected}")
    return Verdict(score=score, extras=extras)


def _finite_number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():  # A NumPy or torch scalar.
        value = value.item()
    is_number = isinstance(value, numbers.Real)
    return float(value) if is_number and abs(value) <= sys.float_info.max else None


def _built_in(name: str) -> Callable[..., Any]:
    if name not in BUILT_IN:
        raise InputError(f"reward.use: {name!r} is not built in. Use {', '.join(BUILT_IN)}, or file.py:function.")
    return BUILT_IN[name]


def _from_source(scorer: Scorer) -> Callable[..., Any]:
    """Runs the uploaded source, not the file, so that an edit in mid-run cannot reach a restarted worker."""
    module = types.ModuleType("oarlock_user_reward")
    module.__file__ = scorer.path
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(scorer.path).parent))
    try:
        exec(compile(scorer.source, scorer.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{scorer.path} could not be imported: {_explain(error, scorer.path)}") from None
    function = getattr(module, scorer.name, None)
    if not callable(function):
        found = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{scorer.path} has no function {scorer.name!r}. It has: {', '.join(found) or 'none'}.")
    return function


def _explain(error: BaseException, path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    text = str(error)[:500].encode(errors="replace").decode()
    return f"{type(error).__name__}: {text}" + (f" (line {lines[-1]})" if lines else "")
