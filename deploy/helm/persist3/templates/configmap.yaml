apiVersion: v1
kind: ConfigMap
{{ include "persist3.metadata" . }}
data:
  persist3.toml: {{ .Values.settings | quote }}
