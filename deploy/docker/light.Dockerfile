# The orchestrator, the reward service and the command line. It has no torch.
#   docker build -f deploy/docker/light.Dockerfile -t oarlock-light .
# For a Ray head, add --build-arg EXTRAS=orchestrator,reward,ray
FROM python:3.11-slim
ARG EXTRAS=orchestrator,reward
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir "/source[$EXTRAS]" && rm -rf /source
RUN useradd --create-home --uid 1000 oarlock && install -d -o oarlock /state /shared
USER 1000
ENTRYPOINT ["oarlock"]
