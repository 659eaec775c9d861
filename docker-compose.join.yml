# Join a vLLM that is already running with the add-on. In .env, API_KEY and WORKER_SECRET must be
# that server's own.
#
#   MODEL=its-model UPSTREAM=http://host.docker.internal:8000 \
#     docker compose -f docker-compose.yml -f docker-compose.join.yml up
x-join: &join
  environment:
    PERSIST3_MODEL: ${MODEL:?name the model that the server serves}
    PERSIST3_UPSTREAM: ${UPSTREAM:?give the server's address}
  extra_hosts: ["host.docker.internal:host-gateway"]

services:
  proxy: *join
  calibrate:
    <<: *join
    depends_on: !override
      redis: {condition: service_healthy}
  vllm: !reset null
