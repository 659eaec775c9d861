apiVersion: 1
providers:
  - name: persist3
    type: file
    options: {path: /etc/grafana/dashboards}
