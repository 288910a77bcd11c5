{{/* What the servers and the download Job both need, to fetch a model into the cache. */}}

{{- define "smg.downloadEnv" -}}
- {name: HOME, value: /cache}
- {name: SMG_SERVICER_CACHE_DIR, value: /cache}
{{- with .Values.hub.endpoint }}
- {name: HF_ENDPOINT, value: {{ trimSuffix "/" . | quote }}}
{{- end }}
{{- if .Values.hub.caCert.name }}
{{- /* The hub's library reads the first since 1.0, and the second before. */}}
- {name: SSL_CERT_FILE, value: /etc/smg-servicer/hub/ca.crt}
- {name: REQUESTS_CA_BUNDLE, value: /etc/smg-servicer/hub/ca.crt}
{{- end }}
{{- end -}}

{{- define "smg.downloadMounts" -}}
- {name: cache, mountPath: /cache}
{{- if .Values.hub.caCert.name }}
- {name: hub-ca, mountPath: /etc/smg-servicer/hub, readOnly: true}
{{- end }}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "smg.downloadVolumes" -}}
{{- $v := .Values -}}
- name: cache
  {{- if include "smg.cacheClaim" . }}
  persistentVolumeClaim: {claimName: {{ include "smg.cacheClaim" . | quote }}}
  {{- else if $v.cache.hostPath }}
  {{- /* A folder that the kubelet made would belong to root. */}}
  hostPath: {path: {{ quote $v.cache.hostPath }}, type: Directory}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- if $v.hub.caCert.name }}
- name: hub-ca
  secret:
    secretName: {{ quote $v.hub.caCert.name }}
    items: [{key: {{ quote $v.hub.caCert.key }}, path: ca.crt}]
{{- end }}
{{- with $v.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Its name, if the cache is on a claim. */}}
{{- define "smg.cacheClaim" -}}
{{- if .Values.cache.claim.size -}}
{{ include "smg.name" . }}-cache
{{- else -}}
{{ .Values.cache.existingClaim }}
{{- end -}}
{{- end -}}

{{/* The model and the adapters that are on a hub, as a JSON list for `smg-servicer download`. */}}
{{- define "smg.downloads" -}}
{{- $flags := include "smg.flagValues" (include "smg.args" (dict "root" .) | fromYamlArray) | fromJson -}}
{{- $names := list (list .Values.model (get $flags "--revision") | compact | join "@") -}}
{{- range .Values.adapters -}}
{{- $names = append $names .path -}}
{{- end -}}
{{- $onTheHub := list -}}
{{- range $names -}}
{{- if not (or (hasPrefix "/" .) (contains "://" .)) -}}
{{- $onTheHub = append $onTheHub . -}}
{{- end -}}
{{- end -}}
{{ toJson (uniq $onTheHub) }}
{{- end -}}
