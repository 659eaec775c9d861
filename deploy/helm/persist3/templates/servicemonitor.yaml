{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "persist3.metadata" . }}
  {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name # the alert rules look for job="persist3"
  selector:
    matchLabels: {{- include "persist3.selector" . | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: 15s}
{{- end }}
