"""Each rank's activations for one long sequence, alone and split over two: python -m benchmarks.sequence_memory"""

import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks.speed.workloads import MODEL
from oarlock.hub.models import resolve_model
from oarlock_common.config.settings import JobSettings
from oarlock_common.process.environment import mismatched_packages
from oarlock_protos.v1.learner_pb2 import Example

TOKENS = 4096


def one_rank(rank: int, ranks: int, store: str, model: str) -> tuple[int, int, dict[str, float]]:
    """The bytes that a real step keeps for its backward pass, and the process's growth in it."""
    sys.modules.update(dict.fromkeys(mismatched_packages()))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    os.environ.update(OARLOCK_GANG_STORE=f"file://{store}/store", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    os.environ.update(OMP_NUM_THREADS=str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    import psutil
    import torch

    from oarlock_learner.engines.deepspeed_engine import DeepSpeedEngine

    learner = {"ranks": ranks, "sequence_parallel": ranks, "zero_stage": 0, "dtype": "fp32"}
    job = {"kind": "sft", "model": model, "output_dir": ".", "data": {"train": ".", "max_length": TOKENS + 1}}
    settings, ids = (
        JobSettings.model_validate(job | {"learner": learner}),
        random.Random(0).choices(range(9999), k=TOKENS),
    )
    engine, kept, sizes = DeepSpeedEngine(settings, model, ids[:32]), dict[int, int](), list[int]()
    weights = {each.untyped_storage().data_ptr() for each in engine.policy.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    engine.policy.register_forward_pre_hook(lambda *_: sizes.append(psutil.Process().memory_info().rss))
    engine.policy.register_forward_hook(lambda *_: sizes.append(psutil.Process().memory_info().rss))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        metrics = engine.train(1, 0, settings, [Example(prompt_ids=[1], completion_ids=ids)])
    return sum(kept.values()), sizes[1] - sizes[0], metrics


def main() -> None:
    model = str(resolve_model(MODEL).path)
    for ranks in (1, 2):
        with (
            tempfile.TemporaryDirectory() as store,
            ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
        ):
            pending = [pool.submit(one_rank, rank, ranks, store, model) for rank in range(ranks)]
            for rank, (kept, growth, metrics) in enumerate(each.result() for each in pending):
                print(
                    f"Rank {rank} of {ranks}: {kept / 1e9:.2f} GB kept for the backward pass, {growth / 1e9:.2f} GB of "
                    f"growth in the forward one; loss {metrics['loss']:.6f}, gradient norm {metrics['grad_norm']:.5f}"
                )


if __name__ == "__main__":
    main()
