{{- define "persist3.name" -}}
{{- ternary .Release.Name (printf "%s-persist3" .Release.Name) (contains "persist3" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{- define "persist3.selector" -}}
app.kubernetes.io/name: persist3
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "persist3.labels" -}}
{{ include "persist3.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "persist3.metadata" -}}
metadata:
  name: {{ include "persist3.name" . }}
  labels: {{- include "persist3.labels" . | nindent 4 }}
{{- end }}
