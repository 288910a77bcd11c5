{{/*
What a counter gained in one interval, for each series. Takes the root, a `name`, a `job` and
optionally further `labels`.

increase() would miss a router's first error, since such a series does not exist before it, and
would guess at the last counts of a pod that has gone. These steps add up to the exact number. They
lag by an interval, so that a scrape which is still under way is not missed. A target that has no
past, as when monitoring is first turned on, starts from its present counts.
*/}}
{{- define "smg.gain" -}}
{{- $step := int .root.Values.monitoring.intervalSeconds -}}
{{- $series := printf "%s{job=%q%s}" .name .job (ternary (print ", " .labels) "" (hasKey . "labels")) -}}
{{- $now := printf "last_over_time(%s[%ds] offset %ds)" $series (mul $step 2) $step -}}
{{- $before := printf "[1h] offset %ds" (mul $step 2) -}}
({{ $now }} - last_over_time({{ $series }}{{ $before }}) >= 0 or {{ $now }} and on (instance) last_over_time(up{job={{ quote .job }}}{{ $before }}))
{{- end -}}

{{/* The sum over all series, which is 0 if there are none. */}}
{{- define "smg.total" -}}
(sum({{ include "smg.gain" . }}) or vector(0))
{{- end -}}

{{/* Each rule gives a number of requests in one interval. So a window's is its sum_over_time(). */}}
{{- define "smg.recordingRules" -}}
{{- $v := .Values -}}
{{- $job := include "smg.job" . -}}
{{- $servers := dict "root" . "job" $job -}}
{{- $requests := merge (dict "name" "smg_servicer_requests_total") $servers -}}
{{- $routers := dict "root" . "job" (print $job "-router") -}}
{{- $errors := merge (dict "name" "smg_router_request_errors_total") $routers -}}
{{- $timed := include "smg.total" (merge (dict "name" "smg_servicer_time_to_first_output_seconds_count") $servers) -}}
{{- $meanwhile := printf "[%ds] offset %ds" (mul $v.monitoring.intervalSeconds 3) (int $v.monitoring.intervalSeconds) -}}
{{- /* Prometheus 2 keeps an edge as it was written, and a whole number may lack its ".0". */ -}}
{{- $edge := printf "le=~%q" (print (regexQuoteMeta (toJson $v.monitoring.objectives.firstTokenSeconds)) "(\\.0)?") -}}

{{- if $v.router.enabled }}
job:smg_servicer_client_requests:count: >-
  {{ include "smg.total" (merge (dict "name" "smg_http_responses_total" "labels" `path=~"/generate|/rerank|/v1/.+", path!~"/v1/(models|tokenizers).*"`) $routers) }}

# The router counts each try that fails, and each stream that is cut. Less the tries that it made
# again, that is one for each client who got an error. "No workers" is a mistyped model if a replica
# was ready and the router knew it; its own gauge also calls a worker healthy that it has only just
# registered. To the router, a client who gives up is no error, so that count is ours.
job:smg_servicer_client_failures:count: >-
  {{ include "smg.total" (merge (dict "labels" `error_type!~"validation_error|no_workers"`) $errors) }}
  - {{ include "smg.total" (merge (dict "name" "smg_worker_retries_total") $routers) }}
  + (sum({{ include "smg.gain" (merge (dict "labels" `error_type="no_workers"`) $errors) }}
  unless on (instance) (min_over_time(smg_worker_health{job={{ quote $routers.job }}}{{ $meanwhile }}) == 1
  and on () (min_over_time(smg_servicer_health_serving{job={{ quote $job }}, service="readiness"}{{ $meanwhile }}) == 1
  and on (instance) smg_servicer_warmup_steps_done{job={{ quote $job }}}))) or vector(0))
  {{- if $v.router.relay.enabled }}
  + {{ include "smg.total" (dict "root" . "job" (print $job "-relay") "name" "smg_servicer_relay_streams_abandoned_total") }}
  {{- else }}
  + {{ include "smg.total" (merge (dict "labels" `outcome="abandoned"`) $requests) }}
  {{- end }}
{{- else }}
job:smg_servicer_client_requests:count: >-
  {{ include "smg.total" $requests }}
job:smg_servicer_client_failures:count: >-
  {{ include "smg.total" (merge (dict "labels" `outcome=~"failed|refused|abandoned"`) $requests) }}
{{- end }}

job:smg_servicer_first_tokens:count: >-
  {{ $timed }}
job:smg_servicer_slow_first_tokens:count: >-
  {{ $timed }}
  - {{ include "smg.total" (merge (dict "name" "smg_servicer_time_to_first_output_seconds_bucket" "labels" $edge) $servers) }}
{{- end -}}

{{/*
True while `bad` requests use up the budget of a `target` too fast. Takes the root, those two, the
name of `all`, and `windows`. Each of those is how many times too fast, a long window that shows
that it matters, and a short one that shows that it still goes on.
*/}}
{{- define "smg.burn" -}}
{{- $job := include "smg.job" .root -}}
{{- $bad := printf "job:smg_servicer_%s:count{job=%q}" .bad $job -}}
{{- $all := printf "job:smg_servicer_%s:count{job=%q}" .all $job -}}
{{- $least := int .root.Values.monitoring.objectives.leastRequests -}}
{{- range $position, $window := .windows -}}
{{- $share := printf "%v * (1 - %v)" (first $window) $.target -}}
{{- if $position }} or {{ end -}}
(sum_over_time({{ $bad }}[{{ index $window 1 }}]) >= {{ $least }} > {{ $share }} * sum_over_time({{ $all }}[{{ index $window 1 }}]) and sum_over_time({{ $bad }}[{{ last $window }}]) > {{ $share }} * sum_over_time({{ $all }}[{{ last $window }}]))
{{- end -}}
{{- end -}}

{{/* The alerts on what clients get, in the form of "smg.alerts". */}}
{{- define "smg.symptomAlerts" -}}
{{- $v := .Values -}}
{{- $name := include "smg.job" . -}}
{{- $job := printf "job=%q" $name -}}
{{- $routers := printf "job=%q" (print $name "-router") -}}
{{- $count := "{{ $value | humanize }}" -}}
{{- $objectives := $v.monitoring.objectives -}}
{{- /* The first two spend 2% and 5% of a month's budget, and the others 10%. */ -}}
{{- $fast := dict "root" . "windows" (list (list 14.4 "1h" "5m") (list 6 "6h" "30m")) -}}
{{- $slow := dict "root" . "windows" (list (list 3 "1d" "2h") (list 1 "3d" "6h")) -}}
{{- $availability := dict "bad" "client_failures" "all" "client_requests" "target" $objectives.availability -}}
{{- $latency := dict "bad" "slow_first_tokens" "all" "first_tokens" "target" $objectives.firstTokenRatio -}}
{{- /* A follower is ready without its leader, and has no workers. */ -}}
{{- $ready := printf "smg_servicer_health_serving{%s, service=\"readiness\"} == 1 and on (instance) smg_servicer_warmup_steps_done{%s}" $job $job -}}
{{- $hasReplicas := or $v.replicas $v.autoscaling.enabled -}}

SmgServicerNoReadyReplica:
  isLeftOut: {{ not $hasReplicas }}
  severity: critical
  summary: {{ printf "No replica of %s is ready." $name | quote }}
  expr: {{ printf "absent(%s)" $ready | quote }}
  labels: {job: {{ quote $name }}}
  for: {{ int $v.monitoring.alerts.outageSeconds }}s

SmgServicerNoRouter:
  isLeftOut: {{ not (and $hasReplicas $v.router.enabled $v.router.replicas) }}
  severity: critical
  summary: {{ printf "No router of %s is running, or none reaches a ready replica." $name | quote }}
  expr: {{ printf "absent(up{%s} == 1) or absent(smg_worker_health{%s} == 1) and on () (%s)" $routers $routers $ready | quote }}
  labels: {job: {{ quote $name }}}
  for: {{ int $v.monitoring.alerts.outageSeconds }}s

SmgServicerAvailabilityBurnFast:
  severity: critical
  summary: {{ printf "%s requests to %s have failed, far more than the objective allows." $count $name | quote }}
  expr: {{ include "smg.burn" (merge (dict) $availability $fast) | quote }}

SmgServicerAvailabilityBurnSlow:
  severity: warning
  summary: {{ printf "%s requests to %s have failed, more than the objective allows." $count $name | quote }}
  expr: {{ include "smg.burn" (merge (dict) $availability $slow) | quote }}
  for: 1h

SmgServicerLatencyBurnFast:
  severity: critical
  summary: {{ printf "%s requests to %s were slow to start, far more than the objective allows." $count $name | quote }}
  expr: {{ include "smg.burn" (merge (dict) $latency $fast) | quote }}

SmgServicerLatencyBurnSlow:
  severity: warning
  summary: {{ printf "%s requests to %s were slow to start, more than the objective allows." $count $name | quote }}
  expr: {{ include "smg.burn" (merge (dict) $latency $slow) | quote }}
  for: 1h
{{- end -}}
