{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $url := urlParse .Values.upstream }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary 443 80 (eq $url.scheme "https")) -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "persist3.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "persist3.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # An empty `from` would admit everyone, so an empty list leaves its rule out.
  ingress:
    {{- with $policy.clients }}
    - from: {{ toJson . }}
      ports: [{port: 8080}]
    {{- end }}
    {{- with $policy.operators }}
    - from: {{ toJson . }}
      ports: [{port: 8081}]
    {{- end }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
        - {port: {{ $port }}}
        {{- range $policy.redisPorts }}
        - {port: {{ . }}}
        {{- end }}
    {{- with $policy.egress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
