# Every role, for NVIDIA GPUs. CUDA comes with torch's wheels, and the driver from the container's runtime.
#   docker build -f deploy/docker/gpu.Dockerfile -t oarlock-gpu .
FROM python:3.11-slim
# vLLM compiles a few kernels when it first runs. KubeRay's probes use wget.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir "/source[gpu,ray]" && rm -rf /source
RUN useradd --create-home --uid 1000 oarlock && install -d -o oarlock /state /shared
USER 1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["oarlock"]
