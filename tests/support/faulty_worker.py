"""The side of `faulty_engine` that runs in vLLM's workers."""

import types

import torch
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

from oarlock_rollout.staged import staged_tensors
from oarlock_rollout.vllm_worker import WeightLoader


class FaultyWorker(WeightLoader):
    _bypassed = ()

    @torch.inference_mode()
    def spoil(self, fault):
        """`fault` is a verb and the path of a module, or a parameter's."""
        verb, _, path = fault.partition(" ")
        if verb == "zero":
            layer = self.get_model().get_submodule(path)
            layer = getattr(layer, "base_layer", layer)
            if layer.weight.numel():
                layer.weight.data.zero_()
                if not hasattr(layer, "cpu_linear"):
                    return
            else:  # A CPU keeps only a packed copy.
                shape = (layer.output_size_per_partition, layer.input_size_per_partition)
                layer.weight = torch.nn.Parameter(torch.zeros(shape, dtype=layer.params_dtype), requires_grad=False)
                dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
        elif verb == "nudge":  # One element, by one step of rounding.
            self.get_model().get_parameter(path).data.view(-1).view(torch.int16)[5] += 1
        elif verb == "unadapt":
            self.get_model().get_submodule(path).lora_b_stacked[-1].zero_()
        elif verb == "bypass":
            self._bypassed = [each for name, each in self.get_model().named_modules() if name.endswith(path)]
            for layer in self._bypassed:
                layer.forward = layer.base_layer.forward

    def mend(self):
        for layer in self._bypassed:
            del layer.forward
        self._bypassed = ()

    def broadcast_from_file(self, path, specs):
        """vLLM's own NCCL engine, with a file in place of its communicator."""
        tensors = staged_tensors(path, specs)
        config = WeightTransferConfig(backend="nccl")
        engine = NCCLWeightTransferEngine(config, self.vllm_config, self.device, self.get_model())
        engine.model_update_group = types.SimpleNamespace(
            broadcast=lambda into, **_: into.copy_(next(tensors)[1]), destroy=lambda: None
        )
        self.weight_transfer_engine = engine
        if self.device.type == "cpu":
            torch.cuda.current_stream = lambda: None
