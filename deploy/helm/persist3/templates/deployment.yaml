{{- $secret := required "Set `secret` to the name of a Secret: see values.yaml." .Values.secret -}}
apiVersion: apps/v1
kind: Deployment
{{ include "persist3.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "persist3.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "persist3.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ sha256sum .Values.settings | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownSeconds 15 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "persist3.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: "{{ required "Set `image.repository` to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve]
          envFrom:
            - secretRef: {name: {{ quote $secret }}}
          env:
            {{- /* By name, so that a pod cannot start without them and keep state of its own. */}}
            {{- range list "PERSIST3_REDIS" "PERSIST3_ADMIN_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}
            {{- end }}
            {{- /* Not a flag, so that commands under `kubectl exec` read it too. */}}
            - {name: PERSIST3_CONFIG, value: /etc/persist3/persist3.toml}
            - name: PERSIST3_UPSTREAM
              value: {{ required "Set `upstream` to vLLM's address." .Values.upstream | quote }}
            - {name: PERSIST3_WORKERS, value: {{ quote .Values.workers }}}
            - {name: PERSIST3_DEADLINES__SHUTDOWN, value: {{ quote .Values.shutdownSeconds }}}
            {{- if .Values.shadow }}
            - {name: PERSIST3_SHADOW, value: "true"}
            {{- end }}
            {{- if .Values.bundle.volume }}
            - name: PERSIST3_BUNDLE
              value: {{ printf "/bundles/%s" (join ":/bundles/" .Values.bundle.files) | quote }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: client, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz: a restart does nothing for a dead vLLM or Redis.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop: # lets the Service stop sending new requests first
              exec: {command: [sleep, "5"]}
          {{- $memory := mul .Values.workers 2 }}
          {{- if not .Values.bundle.volume }}{{ $memory = add (mul .Values.workers 4) 2 }}{{ end }}
          {{- $limits := dict "memory" (printf "%dGi" $memory) }}
          resources: {{ merge (deepCopy (.Values.resources | default dict)) (dict "limits" $limits) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /etc/persist3, readOnly: true}
            {{- if .Values.bundle.volume }}
            - {name: bundles, mountPath: /bundles, readOnly: true}
            {{- end }}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {medium: Memory}}
        - {name: settings, configMap: {name: {{ include "persist3.name" . }}}}
        {{- with .Values.bundle.volume }}
        - name: bundles
          {{- toYaml . | nindent 10 }}
        {{- end }}
