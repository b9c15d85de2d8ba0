"""Samples a second through one reward service, with `gsm8k` on GSM8K's own solutions.

python -m benchmarks.reward_speed FOLDER_WITH_TRAIN_AND_TEST_JSONL

The client shares this machine's cores. It sends groups of 8, as many at once as an orchestrator would.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from oarlock.jobs.job_file import build_reward
from oarlock.jobs.scorers import load_request, pinned, read_scorer
from oarlock.tools.reward_test.service import reward_service
from oarlock_protos.v1.reward_pb2 import AddScorerRequest, ScoreRequest, ScoreSample

GROUP_SIZE, ROUNDS = 8, 5


def request_for(row: dict[str, str]) -> ScoreRequest:
    sample = ScoreSample(
        completion=row["answer"],
        arguments_json=json.dumps({**row, "prompt": row["question"]}),
        completion_ids=range(1000, 1000 + len(row["answer"]) // 3),
    )
    return ScoreRequest(job_id="j", samples=[sample] * GROUP_SIZE)


async def send(stub: Any, requests: list[ScoreRequest]) -> float:
    return sum([verdict.score for request in requests for verdict in (await stub.Score(request)).verdicts])


async def main(folder: Path) -> None:
    lines = [line for split in ("train", "test") for line in (folder / f"{split}.jsonl").read_text().split("\n")]
    requests, reward, rates = [request_for(json.loads(line)) for line in lines if line], build_reward("gsm8k"), []
    async with reward_service() as stub:
        await stub.Load(load_request("j", reward, ["prompt", "answer"], [], None))
        at_once = (await stub.Add(AddScorerRequest(job_id="j", scorer=pinned(read_scorer(reward))))).concurrency
        for _ in range(ROUNDS):
            started = time.perf_counter()
            right = sum(await asyncio.gather(*(send(stub, requests[i::at_once]) for i in range(at_once))))
            rates.append(len(requests) * GROUP_SIZE / (time.perf_counter() - started))
            assert right == len(requests) * GROUP_SIZE
    print(
        f"{statistics.median(rates):.0f} samples/s (median of {ROUNDS} rounds of {len(requests) * GROUP_SIZE}; "
        f"{min(rates):.0f} to {max(rates):.0f}), with {reward.workers} workers and {at_once} calls at once"
    )


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
