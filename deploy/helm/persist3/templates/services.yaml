apiVersion: v1
kind: Service
{{ include "persist3.metadata" . }}
spec:
  selector: {{- include "persist3.selector" . | nindent 4 }}
  ports:
    - {name: client, port: 8080, targetPort: client}
---
# Apart from the model API, so that exposing that does not expose this.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "persist3.name" . }}-admin
  labels: {{- include "persist3.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true # an unready replica is the one to look at
  selector: {{- include "persist3.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
