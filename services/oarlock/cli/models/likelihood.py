import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from oarlock.cli.tables import one_line
from oarlock.tools.likelihood.lines import read_lines
from oarlock.tools.likelihood.scoring import score_texts
from oarlock_common.errors import InputError

Row = dict[str, Any]


def likelihood(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a model folder or a Hub name.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A text on each line.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Each line starts with an id. Rescoring implies it.")] = False,
    scores: Annotated[Path | None, typer.Option(metavar="FILE", help="Rescore, from these `id score` lines.")] = None,
    costs: Annotated[bool, typer.Option("--costs", help="Lower scores are better, as in Kaldi.")] = False,
    weight: Annotated[
        list[float] | None,
        typer.Option(help="Of the model's score. Default: 1. With --reference, give several to try."),
    ] = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Rescore by the mean log-likelihood.")] = False,
    reference: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rescore, and count errors against these `id text` lines.")
    ] = None,
    unit: Annotated[
        Literal["word", "char"] | None,
        typer.Option(help="Of errors. Default: char where there are no spaces to go by."),
    ] = None,
    dtype: Literal["fp32", "bf16"] = "fp32",
    batch_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in one forward pass.")] = 16384,
    hub: Literal["huggingface", "modelscope"] = "huggingface",
) -> None:
    """Score each line of a file by log-likelihood (causal model) or pseudo-log-likelihood (masked model)."""
    from oarlock.tools.likelihood.rescoring import NBest

    rescores = bool(scores or reference or weight)
    weights = weight or [1.0]
    if not all(map(math.isfinite, weights)) or (len(weights) > 1 and not reference):
        raise InputError("--weight must be a finite number. To choose among several, give --reference too.")
    lines = read_lines(file, ids or rescores)
    n_best = NBest.read(lines, file, scores, costs, reference) if rescores else None
    found = score_texts(model, [line.text for line in lines], hub, dtype=dtype, batch_tokens=batch_tokens)
    rows: list[Row] = [
        {**({"id": line.id} if line.id else {}), "text": line.text, "log_likelihood": total, "tokens": count}
        | {"perplexity": _perplexity(total, count)}
        for line, (total, count) in zip(lines, found, strict=True)
    ]
    total = sum(total for total, _ in found)
    count = sum(count for _, count in found)
    print(f"{len(rows)} line(s), {count} token(s), perplexity {_number(_perplexity(total, count))}", file=sys.stderr)
    if not n_best:
        for row in rows:
            numbers = [_number(row["log_likelihood"]), str(row["tokens"]), _number(row["perplexity"])]
            cells = [*([row["id"]] if ids else []), *numbers, row["text"]]
            print(json.dumps(row) if as_json else "\t".join(map(one_line, cells)))
        return

    by_model = {row["id"]: row["log_likelihood"] / (max(1, row["tokens"]) if per_token else 1) for row in rows}
    unit_name = unit or n_best.usual_unit
    rates = {each: n_best.error_rate(n_best.best(by_model, each), unit_name) for each in (0, *weights) if reference}
    for each, rate in rates.items():
        print(f"weight {each:g}: {unit_name[0].upper()}ER {rate:.2%}", file=sys.stderr)
    best_weight = min(weights, key=lambda each: rates.get(each, 0))
    chosen = n_best.best(by_model, best_weight)
    if not as_json:
        print("".join(f"{one_line(f'{name} {n_best.texts[best]}')}\n" for name, best in chosen.items()), end="")
        return
    winners = set(chosen.values())
    for row in rows:
        score = n_best.first_pass[row["id"]] + best_weight * by_model[row["id"]]
        print(json.dumps(row | {"score": score if math.isfinite(score) else None, "chosen": row["id"] in winners}))
    if reference:
        summary = {"unit": unit_name, "weight": best_weight, "error_rate": rates[best_weight], "first_pass": rates[0]}
        print(json.dumps(summary))


def _perplexity(log_likelihood: float, tokens: int) -> float | None:
    return math.exp(min(-log_likelihood / tokens, 700)) if tokens else None


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
