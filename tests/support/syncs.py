"""A real replica in bf16, and a plain transformers model that stands in for its learner."""

import json

import peft
import torch
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_common.weight_sync.weights import content_hash
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import Job, NcclGroup, TensorSpec, WeightsManifest, WeightsVersion
from oarlock_protos.v1.rollout_pb2_grpc import RolloutStub
from tests.support.fault_points import Faults
from tests.support.services import start_service
from tests.support.settings import make_settings

TEXT = list(range(10, 40))
ADAPTER = {"r": 4, "lora_alpha": 12}


class PlainLearner:
    def __init__(self, folder, adapted=False):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
        self.config_json = ""
        if adapted:
            layers = dict(self.model.base_model.named_modules())
            kinds = {
                name.rpartition(".")[2] for name, each in layers.items() if type(each) in (torch.nn.Linear, Conv1D)
            }
            transposed = Conv1D in map(type, layers.values())
            config = {**ADAPTER, "peft_type": "LORA", "target_modules": sorted(kinds), "fan_in_fan_out": transposed}
            self.config_json = json.dumps(config)
            peft.inject_adapter_in_model(peft.LoraConfig(**config), self.model)
        self._exact = {each: each.detach().float() for each in self.model.parameters() if each.requires_grad}
        self._noise = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self, lr=1e-6):
        """Moves each weight by `lr`, as Adam's first step does, in fp32. In bf16 few of them change."""
        for parameter, exact in self._exact.items():
            exact += lr * torch.randn(exact.shape, generator=self._noise).sign()
            parameter.copy_(exact)

    def tensors(self):
        named = {name: each.detach().bfloat16() for name, each in self.model.named_parameters()}
        if not self.config_json:
            return revert_weight_conversion(self.model, named)
        return {f"base_model.model.{n.replace('.default', '')}": each for n, each in named.items() if ".lora_" in n}

    @torch.no_grad()
    def logprobs(self, token_ids):
        logits = self.model(torch.tensor([token_ids])).logits[0, :-1].float()
        return torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(token_ids[1:])).tolist()


class SyncedReplica:
    def __init__(self, processes, folder, model, rollout=None, **sections):
        self.faults, self.step = Faults(folder / "faults"), 0
        env = {**self.faults.environment, "OARLOCK_ROLLOUT_ENGINE": "tests.support.faulty_engine:FaultyEngine"}
        self.stub = RolloutStub(start_service(processes, "rollout", folder, real=True, env=env))
        sections = {"learner": {"dtype": "bf16"}, "data": {"max_length": 512}, **sections}
        settings = make_settings(rollout={"dtype": "bf16", **(rollout or {})}, **sections)
        job = Job(id="j", settings_json=settings.model_dump_json(), model_dir=str(model))
        self.loaded = self.stub.Load(pb.LoadRolloutRequest(job=job))

    def sync(self, learner, fault=None, tensors=None, probe=TEXT, nccl=False, base_hash=""):
        """Returns the replica's `Verification`."""
        tensors = tensors or learner.tensors()
        specs = [TensorSpec(name=n, dtype="bfloat16", shape=t.shape, size_bytes=t.nbytes) for n, t in tensors.items()]
        file = SharedFile(sum(spec.size_bytes for spec in specs))
        for tensor in tensors.values():
            file.memory.write(tensor.contiguous().view(torch.uint8).numpy())
        self.step += 1
        manifest = WeightsManifest(
            version=WeightsVersion(step=self.step, hash=content_hash(specs, [memoryview(file.memory)])),
            tensors=specs,
            probe_token_ids=probe,
            probe_logprobs=learner.logprobs(probe),
            adapter_config_json=learner.config_json,
            base_hash=base_hash,
            shared=file.address,
        )
        if fault:
            self.faults.at("sync", fault)
        source = {"nccl": NcclGroup(host=file.path)} if nccl else {"from_shared_memory": True}
        return self.stub.ReceiveWeights(pb.ReceiveWeightsRequest(job_id="j", weights=manifest, **source)).verification

    def generate(self, tokens=4, seeds=(1,)):
        request = pb.GenerateRequest(job_id="j", prompt_ids=TEXT, seeds=seeds, max_new_tokens=tokens, temperature=1)
        return self.stub.Generate.future(request)
