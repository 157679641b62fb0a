# From the repository's root: docker build -f cluster/Dockerfile -t IMAGE .
# torch's wheels bring CUDA with them, so a machine needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-trixie

# g++ is for torch.compile. Ray's launcher needs rsync and ssh, and KubeRay's health checks need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/unirank
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY search_spaces search_spaces
COPY unirank unirank
RUN pip install --no-cache-dir --constraint constraints.txt .

ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    MLFLOW_DISABLE_TELEMETRY=true \
    DO_NOT_TRACK=1
WORKDIR /root
