"""What both trainers are given."""

import argparse
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
SHOTS = 4
# The lengths of a step's completions in workload D, a group after the other.
LONG_TAIL = (32, 48, 64, 96, 128, 192, 320, 1024, 40, 56, 80, 112, 160, 256, 448, 640)


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    rows: list[dict[str, Any]]  # In the order in which they are trained.
    batch_size: int
    steps: int
    model: str = MODEL
    dtype: str = "fp32"
    max_new_tokens: int = 64
    reward: str = "without_ties"
    lr: float = 1e-6
    schedule: str = "constant"
    seed: int = 0
    has_long_tail: bool = False


def without_ties(completion: str, **columns: Any) -> float:
    return zlib.crc32(completion.encode()) / 2**32


def last_number_is_right(completion: str, answer: str, **columns: Any) -> float:
    numbers = "".join(character if character.isdigit() else " " for character in completion).split()
    return float(numbers[-1:] == [answer])


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def require_gsm8k(parser: argparse.ArgumentParser, folder: Path) -> None:
    if not (folder / "train.jsonl").is_file():
        parser.error(f"{folder} has no train.jsonl. Give a folder with GSM8K's, as in `make bench GSM8K=FOLDER`")


def on_gsm8k(name: str, folder: Path, steps: int, **options: Any) -> Workload:
    """A is GRPO, B is GRPO with a four-shot prompt, C is SFT, and D is GRPO with lengths in a long tail."""
    rows, batch_size = read_rows(folder / "train.jsonl"), {"A": 4, "B": 2, "C": 16, "D": 2}[name]
    options |= {"has_long_tail": True, "max_new_tokens": max(LONG_TAIL)} if name == "D" else {}
    shots = [m for row in rows[-SHOTS:] for m in turn("user", row["question"]) + turn("assistant", row["answer"])]
    chosen = [
        {"prompt": (shots if name == "B" else []) + turn("user", row["question"])}
        | ({"completion": turn("assistant", row["answer"])} if name == "C" else {"answer": row["answer"]})
        for row in rows[: steps * batch_size]
    ]
    return Workload(name, "sft" if name == "C" else "grpo", chosen, batch_size, steps, **options)
