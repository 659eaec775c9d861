image:
  repository: "" # required: where you pushed the image built from the Dockerfile
  tag: "" # the chart's appVersion
  pullSecrets: []

upstream: "" # required: vLLM's address, such as http://vllm:8000

# Required: a Secret of yours, whose keys become variables. It must hold PERSIST3_REDIS and
# PERSIST3_ADMIN_TOKEN, and as a rule holds PERSIST3_UPSTREAM_KEY and PERSIST3_WORKER_SECRET.
secret: ""

bundle:
  # Any volume that every replica can read, such as {persistentVolumeClaim: {claimName: bundles}}.
  # Without one the shipped bundle is used.
  volume: {}
  files: [calibrated.bundle] # one for each served model

shadow: false
settings: "" # the text of a settings file, in TOML
env: [] # more variables, such as OTEL_EXPORTER_OTLP_ENDPOINT

replicas: 2
workers: 1 # for each replica; one uses up to one core
shutdownSeconds: 300 # for open streams to finish
maxUnavailable: 1 # the disruption budget
resources:
  requests: {cpu: 500m, memory: 256Mi}
  # Without `limits.memory`, it is 2Gi for each worker. With the shipped bundle it is 4Gi for each,
  # and 2Gi for an enrolment. Set as much if a bundle of yours uses the embedded model. With that
  # model, also request 1Gi for each worker. See docs/sizing.md.
nodeSelector: {}
tolerations: []

networkPolicy:
  enabled: true
  clients: # who may reach the model API
    - podSelector: {}
  operators: # who may reach /metrics and the console; `kubectl port-forward` always can
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  redisPorts: [6379, 26379]
  egress: [] # more rules, for webhooks, a judge, a collector or a model hub

serviceMonitor:
  enabled: false # needs the Prometheus Operator
  labels: {}
