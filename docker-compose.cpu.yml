# No GPU: the embedded model and the bundle that ships with it, in place of vLLM.
# With UPSTREAM set, that server writes the replies and the embedded model reads for it.
#
#   docker compose -f docker-compose.yml -f docker-compose.cpu.yml up
services:
  proxy:
    environment:
      PERSIST3_MODEL: ""
      PERSIST3_BUNDLE: ""
      PERSIST3_BACKEND: local
      PERSIST3_UPSTREAM: ${UPSTREAM:-}
      PERSIST3_WORKERS: ${WORKERS:-1} # each holds a copy of the model
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: !override
      redis: {condition: service_healthy}
  calibrate: !reset null
  vllm: !reset null
