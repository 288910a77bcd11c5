{{/*
The running pods of chart 1, which have no model label, as JSON: the names of `routers` that would
reach this release's servers, and of `servers` that run this model. `replaced` is whether any server
has another model under the same name. Without a cluster, `lookup` finds no pods.
*/}}
{{- define "smg.unlabelledPods" -}}
{{- $instance := include "smg.instance" . -}}
{{- $args := include "smg.args" (dict "root" .) | fromYamlArray -}}
{{- $found := dict "routers" list "servers" list "replaced" false -}}
{{- $pods := list -}}
{{- if and .Release.IsUpgrade (or .Values.router.enabled .Values.pairedWith) -}}
{{- $pods = (lookup "v1" "Pod" .Release.Namespace "").items | default list -}}
{{- /* A router keeps its tokenizer when the servers are scaled to zero, so their template counts too. */ -}}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "smg.name" .) -}}
{{- $pods = append $pods .spec.template -}}
{{- end -}}
{{- end -}}

{{- range $pod := $pods -}}
{{- $labels := $pod.metadata.labels | default dict -}}
{{- $name := get $labels "app.kubernetes.io/name" -}}
{{- $owner := get $labels "app.kubernetes.io/instance" -}}
{{- $unlabelled := not (hasKey $labels (include "smg.modelLabel" $)) -}}
{{- if not (has (dig "status" "phase" "" $pod) (list "Failed" "Succeeded")) -}}
{{- if and $unlabelled (eq $name "smg-router") (has $owner (list $instance $.Values.pairedWith)) -}}
{{- $_ := set $found "routers" (append $found.routers $pod.metadata.name) -}}
{{- end -}}
{{- range $pod.spec.containers -}}
{{- if and (eq $name "smg-grpc-servicer") (eq $owner $instance) (eq .name "servicer") -}}
{{- if ne (include "smg.modelIdOf" .args) (include "smg.modelIdOf" $args) -}}
{{- $_ := set $found "replaced" (or $found.replaced (eq (include "smg.servedNameOf" .args) (include "smg.servedNameOf" $args))) -}}
{{- else if and $unlabelled $pod.metadata.name -}}
{{- $_ := set $found "servers" (append $found.servers $pod.metadata.name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ toJson $found }}
{{- end -}}
