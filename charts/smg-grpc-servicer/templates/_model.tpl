{{/* A router keeps the first tokenizer that it gets for a name, so it must see only one model. */}}
{{- define "smg.modelLabel" -}}
smg-grpc-servicer/model
{{- end -}}

{{- define "smg.modelId" -}}
{{ .Values.modelId | default (include "smg.modelIdOf" (include "smg.args" (dict "root" .) | fromYamlArray)) }}
{{- end -}}

{{/* Takes a server's arguments. The hash tells models apart, and the name is for people. */}}
{{- define "smg.modelIdOf" -}}
{{- $flags := include "smg.flagValues" . | fromJson -}}
{{- $hash := pick $flags "--model-path" "--revision" "--tokenizer-path" | toJson | sha256sum | trunc 12 -}}
{{- $name := regexReplaceAll "[^A-Za-z0-9]+" (get $flags "--model-path" | base) "-" | trunc 40 -}}
{{ print $name "-" $hash | trimAll "-" }}
{{- end -}}

{{/* Takes a server's arguments. */}}
{{- define "smg.servedNameOf" -}}
{{- $flags := include "smg.flagValues" . | fromJson -}}
{{ get $flags "--served-model-name" | default (get $flags "--model-path") }}
{{- end -}}

{{/* Takes arguments, as `--a=1` or as `--a 1`. Gives a JSON object of each flag's last value. */}}
{{- define "smg.flagValues" -}}
{{- $values := dict -}}
{{- $flag := "" -}}
{{- range . -}}
{{- if hasPrefix "--" . -}}
{{- $parts := splitn "=" 2 . -}}
{{- $flag = $parts._0 -}}
{{- $_ := set $values $flag ($parts._1 | default "") -}}
{{- else -}}
{{- $_ := set $values $flag . -}}
{{- end -}}
{{- end -}}
{{ toJson $values }}
{{- end -}}
