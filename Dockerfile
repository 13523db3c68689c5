# Two images: `collector`, the default, and `trainer`, for GPUs.
FROM python:3.14-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY alembic alembic
COPY docs/runbooks docs/runbooks
COPY dashboard dashboard
COPY monitor monitor
COPY trainer_agent trainer_agent
RUN pip wheel --no-deps --wheel-dir /wheel .

# Not slim: vLLM compiles kernels when it starts. The CUDA libraries come with torch.
FROM python:3.14 AS trainer
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[vllm]"
RUN install -d -o nobody -m 700 /work /trainer-home
COPY examples /examples
ENV HOME=/work STEADYRUN_HOME=/trainer-home PYTHONUNBUFFERED=1
USER nobody
WORKDIR /work
ENTRYPOINT ["steadyrun", "train"]

FROM python:3.14-slim AS collector
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[postgres]"
# Prometheus and Alertmanager also run as `nobody`, so each can read the token that is written for it.
RUN install -d -o nobody -m 700 /data /secrets/prometheus /secrets/alertmanager /trainer-home
ENV STEADYRUN_HOME=/data PYTHONUNBUFFERED=1
USER nobody
WORKDIR /data
EXPOSE 8750
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8750); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["steadyrun"]
CMD ["serve", "--host", "0.0.0.0"]
