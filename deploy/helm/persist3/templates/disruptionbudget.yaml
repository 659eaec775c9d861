apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "persist3.metadata" . }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels: {{- include "persist3.selector" . | nindent 6 }}
