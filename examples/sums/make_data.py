"""Writes sums in the layout of each kind of training: python examples/sums/make_data.py FOLDER"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HELD_OUT = 80


def rows_of(a: int, b: int, rng: random.Random) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each file's name, and its row for this sum. A wrong answer has a neighbouring problem's result."""
    prompt, wrong = f"What is {a} + {b}?", a + b + rng.choice([-20, -10, 10, 20] if a > 20 else [10, 20, 30])
    good, bad, is_good = f"{a} + {b} = {a + b}", f"{a} + {b} = {wrong}", rng.random() < 0.5
    yield "prompts", {"prompt": prompt, "answer": str(a + b), "response": good}
    yield "pairs", {"prompt": prompt, "chosen": good, "rejected": bad}
    yield "labelled", {"prompt": prompt, "completion": good if is_good else bad, "label": is_good}
    # The second step is right if it reports what the first one found.
    found, is_faithful = a + b if is_good else wrong, rng.random() < 0.5
    steps = [good if is_good else bad, f"The answer is {found if is_faithful else rng.randrange(70, 99)}."]
    yield "steps", {"prompt": f"{prompt}\n", "completions": steps, "labels": [is_good, is_faithful]}


def main(folder: Path) -> None:
    rng, pairs = random.Random(0), [(a, b) for a in range(10, 60) for b in range(1, 10)]
    rng.shuffle(pairs)
    files: dict[str, str] = {}
    for number, pair in enumerate(pairs):
        for name, row in rows_of(*pair, rng):
            file = f"{name}-{'test' if number < HELD_OUT else 'train'}.jsonl"
            files[file] = files.get(file, "") + json.dumps(row) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
