global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: persist3
    static_configs:
      - targets: ["proxy:8081"]
