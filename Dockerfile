# The GPU image for all five services: docker build --tag instar:0.1.0 .
FROM vllm/vllm-openai:v0.32.0

# nats-server for `instar run`, and bubblewrap for the code sandbox.
COPY --from=nats:2.10-alpine /usr/local/bin/nats-server /usr/local/bin/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/instar
# AutoModel comes without its pins: see docs/scaling.md. The second line is for the recipes and the trackers.
RUN uv pip install --system --no-cache '/opt/instar[gpu,ray]' \
        math-verify tensorboard wandb \
    && uv pip install --system --no-cache --no-deps nemo-automodel==0.7.0

ENV VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 HOME=/tmp USER=instar
# Other caches follow HOME. FlashInfer would write into its package of precompiled kernels, which only root can.
ENV FLASHINFER_CUBIN_DIR=/tmp/.cache/flashinfer/cubins
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT []
CMD ["instar", "--help"]
