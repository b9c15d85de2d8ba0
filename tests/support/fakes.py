"""Engines with no model, for quick tests of everything around them.

FAKE_SCRIPT, a JSON object, tells them how to misbehave. They note what they are asked in FAKE_JOURNAL.
"""

import asyncio
import hashlib
import json
import os
import random
import time
from pathlib import Path

from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.common_pb2 import TensorSpec
from oarlock_protos.v1.learner_pb2 import GroupLoss
from oarlock_protos.v1.rollout_pb2 import Completion

SCRIPT = json.loads(os.environ.get("FAKE_SCRIPT", "{}"))


def note(event, **details):
    if path := os.environ.get("FAKE_JOURNAL"):
        with open(path, "a") as journal:
            journal.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


def probe(weights, token_ids):
    return [-byte / 64 for byte in hashlib.shake_128(weights).digest(len(token_ids) - 1)]


class FakeLearner:
    """Its weights are a hash of every batch and learning rate so far, so any difference in history shows."""

    description = "a fake learner"
    adapter_config_json = ""

    def __init__(self, settings, model_dir, probe_ids):
        self.weights = bytes(32)
        note("load")

    def train(self, step, lr, settings, examples):
        tokens = [[list(e.prompt_ids), list(e.completion_ids), len(e.sampler_logprobs), e.advantage] for e in examples]
        note("train", step=step, lr=lr, examples=tokens, clip_low=settings.loss.clip_low)
        self.step = step
        if step == SCRIPT.get("crash_at"):
            os._exit(3)
        time.sleep(600 if step == SCRIPT.get("hang_at") else SCRIPT.get("step_s", 0))
        if step >= SCRIPT.get("nan_from", step + 1):
            return {"loss": 0.0, "grad_norm": float("nan"), "updates": 0, "skipped_updates": 1}
        self.weights = hashlib.sha256(self.weights + repr((lr, tokens)).encode()).digest()
        return {"loss": 0.0, "grad_norm": 1.0, "updates": 1, "skipped_updates": 0}

    def evaluate(self, examples):
        losses = SCRIPT.get("eval_losses", {})
        loss = losses.get(str(getattr(self, "step", 0)), 9)
        return [
            GroupLoss(group=e.group, loss=loss * len(e.completion_ids), tokens=len(e.completion_ids)) for e in examples
        ]

    def quantised_base(self):
        return []

    def snapshot(self):
        return [HostTensor(TensorSpec(name="w", dtype="uint8", shape=[32], size_bytes=32), memoryview(self.weights))]

    def logprobs(self, token_ids):
        return probe(self.weights, token_ids)

    def save(self, folder):
        self.export(folder, ())
        self.saves = getattr(self, "saves", 0) + 1
        if self.saves == SCRIPT.get("full_disk_at_save"):
            raise OSError(28, "No space left on device")

    def restore(self, folder):
        self.weights = (folder / "weights").read_bytes()

    def export(self, folder, stop_ids):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "weights").write_bytes(self.weights)


class FakeRollout:
    """Its answers follow from the seed and the weights."""

    description = "a fake replica"

    def __init__(self, settings, model_dir):
        self.weights, self.calls = b"", 0

    async def generate(self, request):
        self.calls += 1
        note("generate", prompt=list(request.prompt_ids), seeds=list(request.seeds), limit=request.max_new_tokens)
        if self.calls == SCRIPT.get("one_replica_dies_at_call") and _first_to_claim("died"):
            os._exit(3)
        weights = self.weights
        await asyncio.sleep(SCRIPT.get("generate_s", 0.01))
        assert self.weights == weights, "the weights changed under a request"
        completions = []
        for seed in request.seeds:
            rng = random.Random(repr((seed, weights)))
            ids = SCRIPT.get("answer") or [rng.randrange(2, 300) for _ in range(rng.randint(1, request.max_new_tokens))]
            cut_off = len(ids) == request.max_new_tokens
            completions.append(Completion(token_ids=ids, logprobs=[-1.0] * len(ids), cut_off=cut_off))
        return completions

    async def load_weights(self, path, tensors):
        weights = Path(path).read_bytes()
        if weights.startswith(b"fail"):
            raise RuntimeError("half of the tensors were loaded")
        if not (self.weights and SCRIPT.get("ignore_pushes")):
            self.weights = weights

    async def load_adapter(self, path, tensors, config_json):
        self.weights = Path(path).read_bytes()

    async def logprobs(self, token_ids):
        return probe(self.weights, token_ids)


def _first_to_claim(name):
    try:
        Path(f"{os.environ['FAKE_JOURNAL']}.{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
