"""The training engine: a transformers model under DeepSpeed."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from oarlock_common.seeds import derive_seed
from oarlock_common.settings import JobSettings
from oarlock_learner import export, grpo_step
from oarlock_learner.loading import load_policy
from oarlock_learner.micro_batch import collate, sequence
from oarlock_learner.policy import Policy
from oarlock_learner.sender import HostTensor
from oarlock_learner.zero import ZeroTrainer, join_gang
from oarlock_protos.v1.learner_pb2 import Example


class DeepSpeedEngine:
    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int]) -> None:
        learner, device = settings.learner, join_gang(settings)
        self._model_dir = model_dir
        self._load = lambda: load_policy(settings, model_dir, probe_ids, device)
        self.policy = self._load()
        if learner.gradient_checkpointing:
            self.policy.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.trainer = ZeroTrainer(self.policy, learner, device)
        where = f"CUDA ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type.upper()
        self.description = f"DeepSpeed on {where}, {learner.dtype}, ZeRO-{learner.zero_stage}, {learner.ranks} rank(s)"
        if self.policy.unpacked_because:
            self.description += f"; one sequence in each pass, because {self.policy.unpacked_because}"

    @cached_property
    def reference(self) -> Policy:
        """The starting model, whole on every rank. Loaded by the first step that has a KL term."""
        return self._load().requires_grad_(False)

    def train(self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example]) -> dict[str, float]:
        reference = self.reference if settings.kl.coef else None
        torch.manual_seed(derive_seed(settings.seed, "learner", step, self.trainer.rank))
        self.trainer.configure(lr, settings.train)
        return grpo_step.train_step(self.trainer, reference, step, settings, examples)

    def snapshot(self) -> list[HostTensor]:
        model = self.policy.model
        return export.as_host_tensors(model, self.trainer.host_copies(export.distinct_tensors(model)))

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        batch = collate([[sequence(token_ids[:1], token_ids[1:])]], self.trainer.device)
        return self.trainer.forward(batch).logprobs.tolist()

    def save(self, folder: Path) -> None:
        self.trainer.save(folder)

    def restore(self, folder: Path) -> None:
        self.trainer.restore(folder)

    def export(self, folder: Path, tensors: Sequence[HostTensor]) -> None:
        export.write_model(folder, self.policy.model, Path(self._model_dir), tensors)
