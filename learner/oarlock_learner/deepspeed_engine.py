"""The training engine: a transformers model under DeepSpeed."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch

from oarlock_common.devices import installed_version
from oarlock_common.errors import InputError
from oarlock_common.seeds import derive_seed
from oarlock_common.settings import JobSettings
from oarlock_learner import export, grpo_step, supervised_step
from oarlock_learner.loading import load_policy
from oarlock_learner.lora import Adapter
from oarlock_learner.micro_batch import MicroBatch, collate, sequence
from oarlock_learner.nccl_sender import NcclSender
from oarlock_learner.policy import Policy, TokenScores
from oarlock_learner.sender import HostTensor
from oarlock_learner.weights import Weights, as_host_tensors
from oarlock_learner.zero import ZeroTrainer, join_gang
from oarlock_protos.v1.learner_pb2 import Example, GroupLoss

_STEPS = {"grpo": grpo_step.train_step, "sft": supervised_step.train_step, "pretrain": supervised_step.train_step}


class DeepSpeedEngine:
    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int]) -> None:
        device = join_gang(settings)
        if settings.rollout.weight_transfer == "nccl" and (device.type != "cuda" or not installed_version("vllm")):
            raise InputError("rollout.weight_transfer=nccl needs a learner on NVIDIA GPUs, with vllm. Set it to host.")
        self.broadcast = NcclSender(device).send
        self._settings, self._model_dir = settings, model_dir
        self._load = lambda: load_policy(settings, model_dir, probe_ids, device)
        self.policy = self._load()
        self._adapter = Adapter(self.policy.model, settings) if settings.lora else None
        self.adapter_config_json = self._adapter.config_json if self._adapter else ""
        if settings.learner.gradient_checkpointing:
            self.policy.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.trainer = ZeroTrainer(self.policy, settings, device)
        self._weights = Weights(self.policy.model, self._adapter, self.trainer.on_host)
        if settings.samples_answers and settings.kl.coef and not settings.lora:
            self.reference.eval()  # Now, so that a lack of memory shows before any generation.
        self._end_turn()

    @contextlib.contextmanager
    def _with_optimiser(self) -> Iterator[None]:
        self.trainer.come_back()
        yield
        self._end_turn()

    def _end_turn(self) -> None:
        if self._settings.samples_answers and self._settings.rollout.take_turns:
            self.trainer.step_aside()

    @property
    def description(self) -> str:
        learner, lora, device = self._settings.learner, self._settings.lora, self.trainer.device
        parts = [f"DeepSpeed on {device.type.upper()}", learner.dtype, f"ZeRO-{learner.stage}"]
        parts += [f"{learner.ranks} rank(s)", f"{self.policy.attention} attention"]
        if lora:
            parts.append(f"{'LoRA' if lora.quantize == 'none' else 'QLoRA'} of rank {lora.rank}")
        unpacked = "" if self.policy.packs else f"; one sequence in each pass, because {self.policy.unpacked_because}"
        return ", ".join(parts) + unpacked

    @cached_property
    def reference(self) -> Policy:
        """The starting model, whole on every rank. A replayed step may need it although the job no longer does."""
        return self._load().requires_grad_(False)

    def _reference_scores(self, batch: MicroBatch, temperature: float) -> TokenScores:
        if not self._adapter:
            return self.reference(batch, temperature)
        with self._adapter.switched_off():
            return self.trainer.forward(batch, temperature)

    def train(
        self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example], skip: Sequence[int] = ()
    ) -> dict[str, float]:
        torch.manual_seed(derive_seed(settings.seed, "learner", step, self.trainer.rank))
        self.trainer.configure(lr, settings.train, skip)
        with self._with_optimiser():
            start = self.trainer.clock()
            metrics = _STEPS[settings.kind](self.trainer, self._reference_scores, step, settings, examples)
            seconds, update_seconds = self.trainer.clock() - start, self.trainer.update_time.read()
        return {**metrics, "passes_seconds": seconds - update_seconds, "update_seconds": update_seconds}

    def evaluate(self, examples: Sequence[Example], settings: JobSettings | None = None) -> list[GroupLoss]:
        return supervised_step.evaluate(self.trainer, settings or self._settings, examples)

    def snapshot(self) -> list[HostTensor]:
        return as_host_tensors(self._weights.trained())

    def quantised_base(self) -> list[HostTensor]:
        lora = self._settings.lora
        return as_host_tensors(self._weights.base()) if lora and lora.quantize != "none" else []

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        batch = collate([[sequence(token_ids[:1], token_ids[1:])]], self.trainer.device)
        return self.trainer.forward(batch).logprobs.tolist()

    def save(self, folder: Path) -> None:
        with self._with_optimiser():
            self.trainer.save(folder)

    def restore(self, folder: Path) -> None:
        with self._with_optimiser():
            self.trainer.restore(folder)

    def export(self, folder: Path, stop_ids: Sequence[int]) -> None:
        export.write_model(folder, self._weights, Path(self._model_dir), stop_ids)
