{{/* Takes `ports`, and the name of that `value`. */}}
{{- define "smg.checkPorts" -}}
{{- $seen := dict -}}
{{- range $name, $port := .ports -}}
{{- with get $seen (toString $port) -}}
{{- fail (printf "%s.%s and %s.%s must differ, but both are %v" $.value . $.value $name $port) -}}
{{- end -}}
{{- $_ := set $seen (toString $port) $name -}}
{{- end -}}
{{- end -}}

{{/* Takes `args`, the name of that `value`, and `owned`, which maps flags to the values that set them. */}}
{{- define "smg.checkFlags" -}}
{{- range .args -}}
{{- $flag := regexFind "^[^= ]*" (toString .) -}}
{{- with get $.owned $flag -}}
{{- fail (printf "%s has %s: set the value %s instead" $.value $flag .) -}}
{{- end -}}
{{- end -}}
{{- end -}}
