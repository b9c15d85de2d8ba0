"""Engines with no model that do the host's work of a large step, and note when they do it."""

import asyncio
import os
import time

import numpy as np

from tests.support.fakes import SCRIPT, FakeLearner, FakeRollout, note
from tests.support.fault_points import hook


class CollatingLearner(FakeLearner):
    """It plans a step and builds each of this rank's passes with the real code, and runs none of them."""

    reads_packed_tokens = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        import oarlock_learner.batching.micro_batch  # noqa: F401

    def train(self, step, lr, settings, examples, skip):
        import torch

        from oarlock_learner.batching.micro_batch import collate
        from oarlock_learner.batching.packing import mini_batches, pack_for_ranks

        note("received", step=step, at=time.time())
        [chosen] = mini_batches(examples, None, settings.seed, step)
        size, tokens = settings.learner.micro_batch_tokens, 0
        packs = pack_for_ranks(chosen, settings.learner.ranks, size, size, pairs_a_token=6 * 4096)
        for number, pack in enumerate(packs[int(os.environ["RANK"])]):
            tokens += len(collate(pack, torch.device("cpu")).targets) if pack else 0
            if not number:
                note("first pass", step=step, at=time.time())
                time.sleep(3)  # As a real pass would, it leaves the cores to the other ranks.
        note("last pass", step=step, tokens=tokens)
        self.weights = step.to_bytes(32)
        return {"loss": 0.0, "grad_norm": 1.0, "updates": 1, "skipped_updates": 0}


class LongRollout(FakeRollout):
    """Its completions are random tokens, as many as are allowed, with random log-probabilities."""

    async def generate(self, request, answers):
        if hook("generating") == "straggle":
            while not os.path.exists("released"):
                await asyncio.sleep(0.1)
        async with self.slots:
            await asyncio.sleep(SCRIPT["generate_s"])
            for answer in answers:
                rng, count = np.random.default_rng(answer.next_seed), request.max_new_tokens
                ids = np.exp(rng.uniform(np.log(100), np.log(49_000), count)).astype(int)  # By Zipf's law.
                answer.add(ids.tolist(), (-rng.exponential(0.5, count)).tolist(), "length")
