"""roberta-base's pseudo-log-likelihoods, against a loop over the masks: python -m benchmarks.likelihood GSM8K_FOLDER"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.speed import workloads
from oarlock.hub.models import resolve_model
from oarlock_common.process.environment import mismatched_packages

MODEL, LINES, ROUNDS = "FacebookAI/roberta-base", 8, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    workloads.require_gsm8k(parser, folder := parser.parse_args().gsm8k)
    sys.modules.update(dict.fromkeys(mismatched_packages()))
    import torch
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    from oarlock_learner.likelihood import Likelihood

    found = resolve_model(MODEL)
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(found.path), AutoTokenizer.from_pretrained(found.path)
    batched = Likelihood(str(found.path), found.context_length)

    @torch.inference_mode()
    def by_loop(text: str) -> float:
        ids, total = tokenizer.encode(text), 0.0
        for place in range(1, len(ids) - 1):
            shown = torch.tensor([[*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]])
            total += float(model(shown).logits[0, place].log_softmax(-1)[ids[place]])
        return total

    questions = [row["question"] for row in workloads.read_rows(folder / "train.jsonl")[:LINES]]
    for name, texts in {
        "First sentences": [text.split(". ")[0] for text in questions],
        "Questions": questions[:2],
    }.items():
        ours, loop = [], []
        for _ in range(ROUNDS):
            start, results = time.perf_counter(), batched(texts)
            middle, expected = time.perf_counter(), list(map(by_loop, texts))
            ours.append(middle - start)
            loop.append(time.perf_counter() - middle)
        gap = max(abs(total - each) for (total, _), each in zip(results, expected, strict=True))
        print(
            f"{name}, {sum(count for _, count in results)} tokens: {min(ours):.1f} s against {min(loop):.1f} s, or "
            f"{min(loop) / min(ours):.2f} times as fast. The largest difference in a line is {gap:.1e}."
        )


if __name__ == "__main__":
    main()
