apiVersion: v1
kind: Service
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- /* A cluster IP would pin a client's one HTTP/2 connection to one replica. */}}
  clusterIP: None
  selector:
    {{- include "smg.serverSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
