"""A job's memory and disk, roughly, from the model's configuration. All results are in bytes."""

from dataclasses import dataclass
from typing import Any, Self

from oarlock_common.errors import InputError
from oarlock_common.settings import JobSettings

_RUNTIME = 0.8e9  # The libraries, and a chunk of logits.


@dataclass(frozen=True)
class Shape:
    """Of a decoder with gated feed-forward layers, as most are."""

    layers: int
    width: int
    inner: int  # Of the feed-forward layers that one token passes through.
    key_width: int
    parameters: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        config = config.get("text_config") or config

        def first(*names: str, default: int | None = None) -> int:
            if (value := next((config[name] for name in names if config.get(name)), default)) is None:
                raise InputError(f"The model's config.json has no {names[0]}, so its size is not known.")
            return value

        layers, width = first("num_hidden_layers", "n_layer", "n_layers"), first("hidden_size", "n_embd", "dim")
        heads = first("num_attention_heads", "n_head", "n_heads")
        size = first("head_dim", default=width // heads)
        key_width = first("num_key_value_heads", default=heads) * size
        inner = first("moe_intermediate_size", "intermediate_size", default=8 * width // 3)
        experts = first("num_experts", "num_local_experts", "n_routed_experts", default=1)
        tables = first("vocab_size") * (1 if config.get("tie_word_embeddings", True) else 2)
        parameters = width * (layers * (2 * heads * size + 2 * key_width + 3 * inner * experts) + tables)
        return cls(layers, width, inner * first("num_experts_per_tok", default=1), key_width, parameters)


def _item_bytes(dtype: str) -> int:
    return 2 if dtype == "bf16" else 4


def _trained(settings: JobSettings, shape: Shape) -> int:
    if not settings.lora:
        return shape.parameters
    return settings.lora.rank * shape.layers * (9 * shape.width + 2 * shape.key_width + 3 * shape.inner)


def _optimiser(settings: JobSettings, shape: Shape) -> int:
    """Adam's two moments, and fp32 weights of its own unless it works on the model's."""
    is_plain = settings.learner.stage == 0 and settings.learner.dtype == "fp32"
    return _trained(settings, shape) * (8 if is_plain else 12)


def learner(settings: JobSettings, shape: Shape, pass_tokens: int, on_cpu: bool) -> float:
    """For each rank."""
    options, item = settings.learner, _item_bytes(settings.learner.dtype)

    def from_stage(stage: int) -> int:
        return options.ranks if options.stage >= stage else 1

    whole = shape.parameters * (0.6 if settings.lora and settings.lora.quantize != "none" else item)
    gradients = 4 * _trained(settings, shape) / from_stage(2)
    optimiser = 0 if options.offload_optimizer and not on_cpu else _optimiser(settings, shape) / from_stage(1)
    here = {name: each for name, each in settings.companions.items() if not each.ranks}
    reference = whole if "reference" in here and (settings.reference.model or not settings.lora) else 0
    snapshot = item * _trained(settings, shape) if on_cpu and settings.samples_answers else 0
    a_layer = 6 * shape.width + 2 * shape.key_width + 3 * shape.inner
    kept = shape.layers * shape.width + a_layer if options.gradient_checkpointing else shape.layers * a_layer
    trained = (whole / from_stage(3) + gradients + optimiser) * (1 + ("critic" in here))
    training = trained + reference + snapshot + pass_tokens * kept * item / options.sequence_parallel
    return _RUNTIME + max(whole, training)  # Even at stage 3, it loads whole.


def rank(holder: str, settings: JobSettings, shape: Shape, pass_tokens: int, on_cpu: bool) -> float:
    """Of the "learner", or of a companion with a service of its own."""
    if holder == "reference":
        return _RUNTIME + shape.parameters * _item_bytes(settings.learner.dtype)
    if holder == "critic":
        settings = settings.model_copy(update={"kind": "reward_model"}).replace("learner", ranks=settings.critic.ranks)
    return learner(settings, shape, pass_tokens, on_cpu)


def stepped_aside(settings: JobSettings, shape: Shape) -> float:
    """A learner's rank, while replicas have their turn."""
    return learner(settings.replace("learner", offload_optimizer=True), shape, pass_tokens=0, on_cpu=False)


def replica(settings: JobSettings, shape: Shape) -> float:
    """For each of its devices: the weights, and the cache of one longest sequence."""
    cache = 2 * shape.layers * shape.key_width * (settings.data.max_length or 0)
    return (
        _RUNTIME
        + (shape.parameters + cache) * _item_bytes(settings.rollout.dtype) / settings.rollout.tensor_parallel_size
    )


def disk(settings: JobSettings, shape: Shape) -> float:
    """The checkpoints that are kept, one more being written, and the export."""
    item, checkpoints = (
        _item_bytes(settings.learner.dtype),
        settings.checkpoint.keep + settings.checkpoint.keep_best + 1,
    )
    each = item * _trained(settings, shape) + _optimiser(settings, shape)
    return (
        checkpoints * each * (1 + ("critic" in settings.companions))
        + item * shape.parameters
        + settings.storage.min_free_gb * 1e9
    )
