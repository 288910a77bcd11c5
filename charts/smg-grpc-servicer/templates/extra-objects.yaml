{{- /* Only text is a template, so that an object can hold braces of its own, as an alert does. */}}
{{- range .Values.extraObjects }}
---
{{ if kindIs "string" . }}{{ tpl . $ }}{{ else }}{{ toYaml . }}{{ end }}
{{- end }}
