"""Formats the comparison of two rewards as text."""

from collections.abc import Mapping
from typing import Any

from oarlock.cli.tables import one_line, table


def describe_comparison(found: Mapping[str, Any]) -> str:
    def shown(name: str, form: str) -> str:
        return "-" if found[name] is None else format(found[name], form)

    failure = f" (the first: {one_line(found['first_error'])})" if found["first_error"] else ""
    rows = [
        ["completions", str(found["samples"])],
        ["no score from the candidate", f"{found['no_verdict']}{failure}"],
        ["mean, reward and candidate", f"{shown('reward_mean', '.4g')} and {shown('candidate_mean', '.4g')}"],
        ["agreement (equal scores)", shown("agreement", ".1%")],
        ["mean gap", shown("mean_gap", ".4g")],
        ["correlation", shown("correlation", ".3f")],
        ["pairs in a group ranked alike", f"{shown('ranked_alike', '.1%')}, and {shown('reversed', '.1%')} reversed"],
    ]
    lines = [table(rows), *(["\nThe largest disagreements:"] if found["largest"] else [])]
    for each in found["largest"]:
        lines.append(
            f"step {each['step']}, row {each['row']}: reward {each['reward']:g}, candidate {each['candidate']:g}"
        )
        lines += [f"  {name}: {one_line(each[name])}" for name in ("prompt", "completion")]
    return "\n".join(lines)
