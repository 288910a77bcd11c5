{{- /*
Renders nothing. A router of chart 1 selects by the labels in the selector of the servers'
Deployment, which cannot change. So no label can hide a new model from it.
*/ -}}
{{- $old := include "smg.unlabelledPods" . | fromJson -}}
{{- if and $old.routers $old.replaced -}}
{{- fail (printf "the router %s is of chart 1, and would use the running model's tokenizer for %s. Upgrade with the running model, and change it once that pod is gone. Or delete that router's Deployment first" (first $old.routers) .Values.model) -}}
{{- end -}}
