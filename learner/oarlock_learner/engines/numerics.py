"""Identifies all that decides how a learner rounds, so that a replay knows when it must be exact."""

import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash

import oarlock_common
import oarlock_learner
from oarlock_common.config.settings import JobSettings
from oarlock_common.process.devices import installed_version

_LIBRARIES = ("torch", "transformers", "deepspeed", "peft", "bitsandbytes", "numpy")
_PROCESSOR = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*$", re.MULTILINE)
_KERNEL_VARIABLES = ("ATEN_", "DNNL_", "MKL_", "OMP_", "ONEDNN_")


def numerics(settings: JobSettings, device: torch.device) -> str:
    """Returns a hash of the code, the libraries, the processor and the threads.

    It is "" where equal steps may still differ: on an accelerator, or with ranks on machines that this cannot see.
    """
    is_one_machine = int(os.environ.get("LOCAL_SIZE", 1)) == dist.get_world_size() and not settings.auxiliary_ranks
    if device.type != "cpu" or not is_one_machine:
        return ""
    packages = (Path(package.__path__[0]) for package in (oarlock_learner, oarlock_common))
    parts = (
        [path.read_bytes() for package in packages for path in sorted(package.rglob("*.py"))],
        list(map(installed_version, _LIBRARIES)),
        sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text()))),
        sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_VARIABLES)),
        torch.get_num_threads(),
    )
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
