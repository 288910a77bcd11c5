{{- /* Renders nothing. It refuses a cache that some pod could not use. */ -}}
{{- $v := .Values -}}
{{- $claim := include "smg.cacheClaim" . -}}

{{- if gt (list $v.cache.existingClaim $v.cache.claim.size $v.cache.hostPath | compact | len) 1 -}}
{{- fail "set only one of cache.existingClaim, cache.claim.size and cache.hostPath" -}}
{{- end -}}

{{- if $v.download.enabled -}}
{{- if not $claim -}}
{{- fail "download.enabled needs cache.existingClaim or cache.claim.size: the servers would not see what it fetches" -}}
{{- end -}}
{{- if not (include "smg.downloads" . | fromJsonArray) -}}
{{- fail "download.enabled has nothing to fetch: neither the model nor an adapter is a name on the hub" -}}
{{- end -}}
{{- end -}}

{{- /* A rollout that may not stop an old pod first needs both at once. */ -}}
{{- $overlaps := not (trimSuffix "%" (toString $v.rollout.maxUnavailable) | int) -}}
{{- $replicas := ternary $v.autoscaling.maxReplicas $v.replicas $v.autoscaling.enabled -}}
{{- $hasSeveralPods := or $overlaps (gt (mul $replicas $v.nodes) 1) -}}
{{- if and $claim (or $hasSeveralPods $v.download.enabled) -}}
{{- $modes := list $v.cache.claim.accessMode -}}
{{- if $v.cache.existingClaim -}}
{{- /* Without a cluster, or before the claim is made, there is nothing to check. */ -}}
{{- $modes = dig "spec" "accessModes" (list "ReadWriteMany") (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim) -}}
{{- end -}}
{{- $isOneNode := or (not $hasSeveralPods) (hasKey $v.nodeSelector "kubernetes.io/hostname") -}}
{{- if not (or (has "ReadWriteMany" $modes) (and (has "ReadWriteOnce" $modes) $isOneNode)) -}}
{{- fail (printf "the cache's claim %s is %s, but several pods need it at once, and all but the first could wait for ever. Use a ReadWriteMany claim or cache.hostPath. With ReadWriteOnce, you can also keep the pods on one node by kubernetes.io/hostname in nodeSelector" $claim (join ", " $modes)) -}}
{{- end -}}
{{- end -}}
