"""The engine of a learner service that holds only one auxiliary model: the critic or the reference model."""

from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock_common.config.settings import JobSettings
from oarlock_learner.batching.packing import trained_count
from oarlock_learner.training.auxiliary_models import Critic, Reference
from oarlock_learner.training.per_token import PerToken
from oarlock_learner.training.steps.token_advantages import judged, token_advantages
from oarlock_learner.training.zero_trainer import join_process_group
from oarlock_learner.weight_sync.sender import HostTensor, hash_tensors
from oarlock_protos.v1.learner_pb2 import Annotation, Example


def annotations(
    field: str, score: Callable[[JobSettings, list[Example]], PerToken], settings: JobSettings, given: Sequence[Example]
) -> list[Annotation]:
    found = score(settings, [example for example in given if trained_count(example)])
    return [Annotation(**{field: found[example].tolist() if trained_count(example) else []}) for example in given]


class AuxiliaryEngine:
    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int], name: str) -> None:
        ranks = settings.auxiliary_ranks[name]
        sharing = settings.learner.sequence_parallel
        settings = settings.replace("learner", ranks=ranks, sequence_parallel=1 if ranks % sharing else sharing)
        device = join_process_group(settings)
        self.description = f"the {name} on {ranks} rank(s) of its own"
        self.critic = Critic(settings, model_dir, probe_ids, device) if name == "critic" else None
        self._reference = Reference(settings, model_dir, probe_ids, device, of=None)
        if not self.critic:
            self._reference.policy.eval()

    def annotate(self, examples: Sequence[Example], settings: JobSettings) -> list[Annotation]:
        if self.critic:
            return annotations("values", self.critic.values, settings, examples)
        return annotations("reference_logprobs", self._reference.logprobs, settings, examples)

    def train(
        self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example], skip: Sequence[int] = ()
    ) -> dict[str, float]:
        """Trains the critic for one step, and returns its metrics. Does nothing for the reference model.

        The examples carry all their annotations, from which it computes the same returns as the actor's ranks do.
        """
        if not (self.critic and (examples := judged(examples))):
            return {}
        old, reference, values = (PerToken.given(examples, f) for f in ("logprobs", "reference_logprobs", "values"))
        assert values
        returns = token_advantages(settings, examples, old, reference, values).returns
        return self.critic.train(step, lr, skip, settings, examples, values, returns)

    def snapshot(self) -> list[HostTensor]:
        return []

    def weights_hash(self) -> str:
        return hash_tensors([])

    def save(self, folder: Path) -> None:
        if self.critic:
            self.critic.save(folder)

    def restore(self, folder: Path) -> None:
        if self.critic:
            self.critic.restore(folder)
