"""Measures a demo run's starting and exported models with plain transformers, and nothing from Oarlock.

python examples/demo/check.py RUN_FOLDER
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, logging


def accuracy(name: str, job: dict[str, Any]) -> float:
    rows = [json.loads(line) for line in Path(job["data"]["eval"]).read_text().splitlines()]
    system = {"role": "system", "content": job["data"]["system_prompt"]}
    chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    output = model.generate(**prompts, do_sample=False, max_new_tokens=job["rollout"]["max_new_tokens"])
    replies = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    right = [re.findall(r"\d+", reply)[-1:] == [row["answer"]] for reply, row in zip(replies, rows, strict=True)]
    return sum(right) / len(right)


if __name__ == "__main__":
    logging.disable_progress_bar()
    run = Path(sys.argv[1])
    job = yaml.safe_load((run / "job.yaml").read_text())
    before, after = accuracy(job["model"], job), accuracy(str(run / "model"), job)
    print(f"held-out accuracy under plain transformers: {before:.1%} before, {after:.1%} after")
