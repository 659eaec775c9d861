# The proxy, with the embedded model's runtime. `--build-arg EXTRAS=local` adds a CPU build of torch
# for text guards, and `otel` adds spans.
ARG PYTHON_IMAGE=python:3.14.8-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ARG EXTRAS=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv /opt/persist3
COPY constraints.txt ./
# The default torch brings gigabytes of CUDA. uv knows where PyTorch keeps its CPU builds.
RUN case "$EXTRAS" in *local*) \
      pip install uv==0.14.0 \
      && uv pip install --no-cache -p /opt/persist3 -c constraints.txt --torch-backend cpu torch;; \
    esac
COPY pyproject.toml README.md LICENSE ./
COPY detector detector
COPY guards guards
COPY service service
COPY persist3 persist3
RUN /opt/persist3/bin/pip install -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM ${PYTHON_IMAGE}
RUN groupadd --gid 10001 persist3 \
    && useradd --uid 10001 --gid 10001 --create-home --home-dir /data persist3
COPY --from=build /opt/persist3 /opt/persist3
COPY deploy/first-start.sh /opt/persist3/bin/first-start.sh
ENV PATH=/opt/persist3/bin:$PATH \
    HOME=/data \
    PERSIST3_DATA_DIR=/data \
    PERSIST3_CACHE_DIR=/data/cache \
    PERSIST3_HOST=0.0.0.0 \
    PERSIST3_ADMIN_HOST=0.0.0.0 \
    HF_HUB_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080 8081
HEALTHCHECK --interval=15s --timeout=5s --start-period=5m \
    CMD python -c "import os, http.client as h; \
c = h.HTTPConnection('127.0.0.1', int(os.environ.get('PERSIST3_ADMIN_PORT', 8081))); \
c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"
ENTRYPOINT ["persist3"]
CMD ["serve"]
