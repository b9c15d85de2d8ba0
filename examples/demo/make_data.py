"""Writes the demo's sums: python examples/demo/make_data.py FOLDER"""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 80


def main(folder: Path) -> None:
    pairs = [(a, b) for a in range(10, 40) for b in range(2, 10)]
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("test", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        rows = ({"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in part)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
