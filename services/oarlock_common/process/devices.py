"""Finds this process's devices without importing torch."""

import importlib.metadata
import os
import re
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from oarlock_protos.v1.orchestrator_pb2 import Device

_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def torch_is_cpu_only() -> bool:
    return (installed_version("torch") or "").endswith("+cpu")


def parse_gpus(listing: str, visible: str | None) -> list[Device]:
    """The GPUs in nvidia-smi's `index, uuid, compute_cap` lines that CUDA_VISIBLE_DEVICES leaves, in its order."""
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines() if line.count(",") == 2]
    gpus = {index: Device(id=uuid, kind="cuda", fast_bf16=_major(cap) >= 8) for index, uuid, cap in rows}
    if visible is None:
        return list(gpus.values())
    chosen = []
    for name in (part.strip() for part in visible.split(",")):
        gpu = gpus.get(name) or next((g for g in gpus.values() if name.startswith("GPU-") and name in g.id), None)
        if gpus and name.startswith("MIG-"):
            gpu = Device(id=name, kind="cuda", fast_bf16=True)
        if gpu is None:  # CUDA, too, stops at the first name that it does not know.
            break
        chosen.append(gpu)
    return chosen


def _major(compute_capability: str) -> int:
    major = compute_capability.partition(".")[0]
    return int(major) if major.isdigit() else 0


def _listing(columns: str = "index,uuid,compute_cap") -> str:
    query = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _described(gpus: list[Device]) -> list[Device]:
    """Fills in each GPU's memory size, and its host's name and memory size."""
    sizes = gpu_memory_bytes() if gpus else {}
    for gpu in gpus:
        gpu.memory_bytes = sizes.get(gpu.id, 0)
        gpu.host, gpu.host_memory_bytes = host()
    return gpus


def all_gpus() -> list[Device]:
    """Returns all of the machine's GPUs, whether or not they are visible to this process."""
    return _described(parse_gpus(_listing(), None))


def gpu_memory_bytes() -> dict[str, int]:
    """Returns each GPU's total memory, by id."""
    return {uuid: int(size) << 20 for uuid, size in re.findall(r"(\S+), (\d+) MiB", _listing("uuid,memory.total"))}


def _npus() -> list[Device]:
    if not installed_version("torch-npu"):
        return []
    present = [str(number) for number in range(len(list(Path("/dev").glob("davinci[0-9]*"))))]
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ",".join(present)).replace(" ", "").split(",")
    return [Device(id=f"npu{n}@{socket.gethostname()}", kind="npu", fast_bf16=True) for n in visible if n in present]


def detect() -> list[Device]:
    """The visible CUDA devices if torch can use any, else Ascend NPUs, else this machine's CPU."""
    gpus = [] if torch_is_cpu_only() else parse_gpus(_listing(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return _described(gpus) or _npus() or [cpu()]


def cpu() -> Device:
    name, size = host()
    return Device(id=f"cpu@{socket.gethostname()}", kind="cpu", memory_bytes=size, host=name, host_memory_bytes=size)


def host() -> tuple[str, int]:
    """Returns a name for this process's host memory, and its size in bytes: the machine's, or a container's limit."""
    name = socket.gethostname()
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _MEMORY_LIMITS:
        if path.is_file() and (text := path.read_text().strip()).isdigit() and int(text) < size:
            return f"{name}/{path.parent.stat().st_ino}", int(text)  # Containers may have their machine's name.
    return name, size


def visibility(gpu_ids: Sequence[str]) -> dict[str, str]:
    """Returns the environment in which a process sees just these GPUs, by index: not every library takes UUIDs."""
    numbers = {gpu.id: str(number) for number, gpu in enumerate(all_gpus())}
    visible = ",".join(numbers.get(gpu_id, gpu_id) for gpu_id in gpu_ids)
    return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # nvidia-smi's order.


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0))
