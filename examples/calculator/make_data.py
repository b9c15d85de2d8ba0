"""Writes products to be worked out, each after one worked example: python examples/calculator/make_data.py FOLDER"""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 32
LEAD_IN = [
    {"role": "system", "content": "To use the calculator, write <calc>SUM</calc>. Then give the answer."},
    {"role": "user", "content": "What is 31 * 18?"},
    {"role": "assistant", "content": "<calc>31 * 18</calc>"},
    {"role": "user", "content": "Result: 558"},
    {"role": "assistant", "content": "It is 558."},
]


def main(folder: Path) -> None:
    pairs = random.Random(0).sample([(a, b) for a in range(32, 100) for b in range(32, 100)], 1000)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("test", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        rows = (
            {"prompt": [*LEAD_IN, {"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)}
            for a, b in part
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
