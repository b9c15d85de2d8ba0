"""Runs models of real shape on the meta device, where the learner takes its CUDA branches and allocates nothing."""

import collections
import contextlib
import copy
import weakref
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from oarlock_learner.batching.micro_batch import sequence
from oarlock_learner.gpu_check.shapes import SHAPES
from oarlock_learner.model import attention
from oarlock_learner.model.fused.layers import fuse_layers
from oarlock_learner.model.lora import Adapter
from oarlock_learner.model.policy import CausalPolicy
from tests.support.settings import make_settings

META = torch.device("meta")
aten = torch.ops.aten
CPU = torch.device("cpu")


def group(prompt_tokens, completions, completion_tokens, first_id=1):
    """A tree: one prompt and its completions. A pack is a list of trees."""
    return [sequence([first_id] * prompt_tokens, [2] * completion_tokens) for _ in range(completions)]


def meta_model(shape, head="CausalLM", **overrides):
    """`shape` is a key of SHAPES, or a config as a dict."""
    fields = copy.deepcopy(SHAPES[shape] if isinstance(shape, str) else shape)
    config = transformers.AutoConfig.for_model(**fields | overrides)
    with META:
        return getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=torch.bfloat16)


def as_on_cuda(policy, checkpointing=False, lora_rank=0, kernel="varlen"):
    """Sets a policy up as the learner does on a GPU in bf16."""
    fuse_layers(policy.model)
    policy.model.set_attn_implementation(attention.implementation(kernel))
    policy.packs = True
    policy.attention = kernel
    if lora_rank:
        with META:
            Adapter(policy.model, make_settings(lora={"rank": lora_rank}))
    if checkpointing:
        policy.model.gradient_checkpointing_enable({"use_reentrant": False})
    return policy.train()


def meta_policy(shape, checkpointing=False, lora_rank=0, kernel="varlen", **overrides):
    return as_on_cuda(CausalPolicy(meta_model(shape, **overrides)), checkpointing, lora_rank, kernel)


class _CudaRmsNorm(torch.autograd.Function):
    """Keeps what CUDA's fused kernel keeps. On other devices, torch makes it of parts that keep fp32 copies."""

    @staticmethod
    def forward(ctx, x, shape, weight, epsilon):
        ctx.save_for_backward(x.contiguous(), weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), None, torch.empty_like(weight), None


class Trace(TorchDispatchMode):
    """Counts operations and the device's bytes, and lists what would stall or fail on a GPU.

    What the host reads from the device is zeros. The other waits, such as `nonzero`, boolean indices and
    `repeat_interleave` without `output_size`, need values to size their results, and so raise an error.
    """

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()
        self.waits = []
        self.strays = []  # Operations that mix host tensors with the device's.
        self.live_bytes = 0
        self.peak_bytes = 0  # With the weights' gradients, and with the head's softmax unfused.
        self.saved_bytes = 0  # Held between the forward and the backward pass.
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = function.overloadpacket
        self.calls[name.__name__] += 1
        inputs = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        self._seen.update(each.untyped_storage() for each in inputs if each.is_meta)
        on_device = any(each.is_meta for each in inputs)
        from_host = any(not each.is_meta and each.dim() > 0 for each in inputs)
        if name is aten._to_copy and not on_device and options.get("device") == META:
            self.waits += [] if options.get("non_blocking") else ["a blocking copy from the host"]
        elif on_device and from_host:
            self.strays.append(str(function))
        elif on_device and name is aten._local_scalar_dense:
            self.waits.append("a read of one number")
            return torch.zeros((), dtype=inputs[0].dtype).item()
        elif on_device and name is aten._to_copy and options.get("device") == CPU:
            self.waits.append("a copy to the host")
            return torch.zeros(inputs[0].shape, dtype=options.get("dtype", inputs[0].dtype))
        result = function(*arguments, **options)
        for each in tree_leaves(result):
            if torch.is_tensor(each) and each.is_meta:
                self._count(each.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class _Literals(TorchFunctionMode):
    """A device tensor made from Python's numbers is a blocking copy too, which the dispatcher never sees."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            self._waits.append(f"{function.__name__} of host values")
        return result


@contextlib.contextmanager
def tracing():
    with mock.patch("torch.nn.functional.rms_norm", _CudaRmsNorm.apply), Trace() as trace, _Literals(trace.waits):
        yield trace


def trace_pass(policy, pack):
    """Returns the Trace of one forward and backward pass."""
    with tracing() as trace:
        loss = policy(policy.collate(pack, META))[0].sum()
        trace.saved_bytes = trace.live_bytes
        loss.backward()
    policy.zero_grad()
    return trace


def saved_bytes(shape, pack, checkpointing=False, lora_rank=0):
    """Returns the bytes of activations that a pass in bf16 keeps on a GPU for its backward half."""
    return trace_pass(meta_policy(shape, checkpointing, lora_rank), pack).saved_bytes
