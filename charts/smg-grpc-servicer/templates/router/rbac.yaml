{{- if .Values.router.enabled }}
{{- $metadata := include "smg.routerMetadata" (dict "root" .) | nindent 2 }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata }}
{{- /* Also with a relay: the routers from before it was enabled watch pods until they are gone. */}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "smg.name" . }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ include "smg.name" . }}-router, namespace: {{ quote .Release.Namespace }}}
{{- end }}
