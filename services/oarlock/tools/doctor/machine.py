"""Checks the machine's devices, shared memory, disk and ports."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from oarlock.plan.usage import gigabytes
from oarlock.tools.doctor.finding import Finding, ok
from oarlock_common.process import devices
from oarlock_common.process.environment import child_environment

SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_BYTES = 1 << 30
_COUNT_GPUS = "import torch; torch.cuda.init(); print(torch.cuda.device_count())"


def visible_devices() -> Iterator[Finding]:
    present = devices.all_gpus()
    found = devices.detect()
    if found[0].kind == "cuda" and devices.installed_version("torch"):
        yield _as_torch_sees(len(found))
    elif found[0].kind != "cpu":
        yield ok(f"{len(found)} {found[0].kind.upper()} device(s)")
    elif not present:
        hint = " If there is a GPU, nvidia-smi does not list it: check the driver, or Docker's --gpus."
        yield ok(f"{devices.cpu_cores()} CPU core(s), and no GPU.{'' if devices.torch_is_cpu_only() else hint}")
    elif devices.torch_is_cpu_only():
        text = f"There are {len(present)} GPU(s), but torch is a CPU build, so training would run on the CPU."
        yield Finding("warning", text, "Install the `gpu` extra into a new environment.")
    else:
        text = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r} hides all {len(present)} GPU(s)."
        yield Finding("warning", text, f"Unset it, or give numbers from 0 to {len(present) - 1}.")


def _as_torch_sees(count: int) -> Finding:
    command = [sys.executable, "-P", "-c", _COUNT_GPUS]
    try:
        result = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return Finding("error", "torch hangs as it starts CUDA.", "Look for the driver's errors in dmesg.")
    if result.stdout.split()[-1:] == [str(count)]:
        return ok(f"{count} GPU(s), which torch can use")
    reason = (result.stderr.strip() or f"It counts {result.stdout.strip()}.").splitlines()[-1]
    fix = "Update the driver, or install a torch that is built for its version of CUDA."
    return Finding("error", f"nvidia-smi lists {count} GPU(s), which torch cannot use. {reason}", fix)


def shared_memory() -> Iterator[Finding]:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    text = f"{SHARED_MEMORY} has {gigabytes(free)} free"
    fix = "Give Docker --ipc=host or --shm-size=8g. On Kubernetes, mount an emptyDir with `medium: Memory` there."
    yield ok(text) if free >= _ENOUGH_SHARED_BYTES else Finding("error", f"{text}; vLLM and NCCL need about 1 GB.", fix)


def disk(folder: Path, needed_bytes: float, purpose: str, fix: str) -> Iterator[Finding]:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield Finding("error", f"{folder}, for {purpose}, cannot be written.", fix)
        return
    free = shutil.disk_usage(existing).free
    text = f"{folder} has {gigabytes(free)} free, and needs {gigabytes(needed_bytes)} for {purpose}."
    yield ok(text) if free >= needed_bytes else Finding("error", text, fix)


def ports(host: str, wanted: Mapping[str, int]) -> Iterator[Finding]:
    """Checks that each port is free. `wanted` maps a setting's name to its port."""
    for setting, port in wanted.items():
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            fix = f"`ss -ltnp 'sport = :{port}'` names whoever has it. End that, or change {setting}."
            yield Finding("error", f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}.", fix)
        else:
            yield ok(f"{host}:{port} is free" if port else f"{host} has a free port")
