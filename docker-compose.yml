# persist3 in front of vLLM on one NVIDIA GPU. See docs/deploy.md.
#
#   deploy/init-env.sh
#   MODEL=Qwen/Qwen2.5-7B-Instruct docker compose up
name: persist3

x-persist3: &persist3
  build:
    context: .
    args:
      EXTRAS: ${EXTRAS:-}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shared: &shared
  PERSIST3_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  PERSIST3_BUNDLE: /data/models/${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}/calibrated.bundle
  PERSIST3_BACKEND: vllm
  PERSIST3_UPSTREAM: http://vllm:8000
  PERSIST3_UPSTREAM_KEY: ${API_KEY:?run deploy/init-env.sh}
  PERSIST3_WORKER_SECRET: ${WORKER_SECRET:?run deploy/init-env.sh}
  PERSIST3_REDIS: redis://:${REDIS_PASSWORD:?run deploy/init-env.sh}@redis:6379

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # rotates, which the default driver does not

services:
  proxy:
    <<: [*persist3, *service]
    environment:
      <<: *shared
      PERSIST3_ADMIN_TOKEN: ${ADMIN_TOKEN:?run deploy/init-env.sh}
      PERSIST3_SHADOW: ${SHADOW:-false}
      PERSIST3_WORKERS: ${WORKERS:-2}
    env_file: &settings
      - {path: persist3.env, required: false} # any other PERSIST3_* or OTEL_* variable
    ports:
      - ${LISTEN:-127.0.0.1}:8080:8080
      - 127.0.0.1:8081:8081
    volumes: [data:/data]
    networks: [model, state, monitoring]
    stop_grace_period: 310s # open streams get 300 to finish
    depends_on:
      calibrate: {condition: service_completed_successfully}
      redis: {condition: service_healthy}

  # Exits at once if the volume has a bundle for this model.
  calibrate:
    <<: *persist3
    entrypoint: [first-start.sh, /prompts]
    environment: *shared
    env_file: *settings
    healthcheck: {disable: true}
    volumes:
      - data:/data
      - ${PROMPTS:-no-prompts}:/prompts:ro
    networks: [model, state] # enrolled prompts carry over to a new bundle
    depends_on:
      vllm: {condition: service_healthy}
      redis: {condition: service_healthy}

  vllm:
    <<: *service
    build:
      context: .
      dockerfile: Dockerfile.vllm
    command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --port 8000 ${VLLM_ARGS:-}
    environment:
      VLLM_API_KEY: ${API_KEY:?run deploy/init-env.sh}
      PERSIST3_WORKER_SECRET: ${WORKER_SECRET:?run deploy/init-env.sh}
      HF_TOKEN:
      XDG_CACHE_HOME: /cache # weights and compiled graphs
      FLASHINFER_WORKSPACE_BASE: /cache
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as u; u.urlopen("http://127.0.0.1:8000/health")
      interval: 10s
      start_period: 1h # a first start downloads the model
    shm_size: 8gb
    volumes: [weights:/cache]
    networks: [model]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  redis:
    <<: *service
    image: redis:7.4.7-alpine
    command:
      - redis-server
      - --port
      - "6379"
      - --dir
      - /data
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?run deploy/init-env.sh}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/init-env.sh}
    healthcheck:
      test: redis-cli -p 6379 ping | grep -q PONG
      interval: 5s
      start_period: 5m # a large file takes a while to load
    volumes: [redis:/data]
    networks: [state]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.listen-address=0.0.0.0:9090
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    networks: [monitoring]

  grafana:
    <<: *service
    image: grafana/grafana:12.0.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/init-env.sh}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/persist3.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: [127.0.0.1:3000:3000]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    networks: [monitoring]

networks:
  model:
  state: {internal: true}
  monitoring:

volumes:
  data:
  no-prompts:
  weights:
  redis:
  prometheus:
  grafana:
