"""The machine's matrix-multiply rate, and the memory that a command's processes use."""

import contextlib
import multiprocessing
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SAMPLE_S = 0.5


def matrix_rate(dtype: str) -> float:
    """FLOP a second in a large square product: the best of ten, in the better of torch's two libraries."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # So that no device stays in use.
        return apart.submit(_matrix_rate, dtype).result()


def _matrix_rate(dtype: str) -> float:
    import torch

    gpu = torch.cuda.is_available()
    size, kind = 8192 if gpu else 2048, torch.bfloat16 if dtype == "bf16" else torch.float32
    a = torch.randn(size, size, dtype=kind, device="cuda" if gpu else "cpu")
    products = [lambda: a @ a] + (
        [] if gpu else [lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], "")]
    )
    times = []
    for product in products * 10:
        start = time.perf_counter()
        with contextlib.suppress(RuntimeError):  # oneDNN has no bf16 before AVX-512.
            product()[0, 0].item()
            times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


@dataclass
class Peaks:
    """Resident bytes. Shared pages count in each process that maps them, except in `shared_once`."""

    together: int = 0  # Of all processes at one moment.
    shared_once: int = 0  # The sum of their proportional set sizes.
    on_gpus: int = 0
    by_command: dict[str, int] = field(default_factory=dict)  # Each process's own peak, which the kernel records.

    def of(self, module: str) -> int:
        return sum(peak for command, peak in self.by_command.items() if module in command)


def run_measured(command: list[str], environment: dict[str, str], log: Path, gpu: bool) -> Peaks:
    """Raises CalledProcessError if it fails."""
    peaks, family, turn = Peaks(), dict[int, str](), 0
    with log.open("w") as output, psutil.Popen(command, env=environment, stdout=output, stderr=output) as root:
        while root.poll() is None:
            if turn % 10 == 0:  # Finding them costs far more than reading their sizes.
                with contextlib.suppress(psutil.Error):
                    family = {p.pid: f"{p.pid} {' '.join(p.cmdline())}" for p in [root, *root.children(recursive=True)]}
                peaks.shared_once = max(peaks.shared_once, sum(map(_proportional, family)))
                peaks.on_gpus = max(peaks.on_gpus, _gpu_bytes() if gpu else 0)
            sizes = {name: resident(pid) for pid, name in family.items()}
            peaks.together = max(peaks.together, sum(now for now, _ in sizes.values()))
            peaks.by_command |= {name: peak for name, (_, peak) in sizes.items() if peak}
            turn += 1
            time.sleep(_SAMPLE_S)
    if root.returncode:
        raise subprocess.CalledProcessError(root.returncode, command, log.read_text(errors="replace"))
    return peaks


def resident(pid: int) -> tuple[int, int]:
    """Now, and at most."""
    try:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return int(status["VmRSS"].split()[0]) << 10, int(status["VmHWM"].split()[0]) << 10
    except (OSError, KeyError):
        return 0, 0


def _proportional(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_full_info().pss
    except psutil.Error:
        return 0


def _gpu_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split())) << 20
