"""Sets the environment variables that vLLM and OpenMP read when they are imported."""

import os

_ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork is not safe beside gRPC.
    # All of a replica's processes run on one machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Pinned threads would put every replica on the same cores, and hold one core back.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


def prepare(threads: int) -> bool:
    """Sets the variables that the user has not set, imports vLLM, and returns whether it runs on a CPU."""
    for name, value in {**_ENVIRONMENT, "OMP_NUM_THREADS": str(max(1, threads))}.items():
        os.environ.setdefault(name, value)
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        # Otherwise vLLM starts one more process, only in order to pin its threads.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        # oneDNN keeps a kernel of 0.3 MB for each shape of layer and number of tokens. Its default of 1,024 takes
        # thousands of steps to fill, and making one again takes about a millisecond.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    return current_platform.is_cpu()
