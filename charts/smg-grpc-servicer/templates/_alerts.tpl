{{/* The alerts on causes, by name. Each has a section of that name in docs/runbook.md. */}}
{{- define "smg.alerts" -}}
{{- $limits := .Values.monitoring.alerts -}}
{{- $job := printf "job=%q" (include "smg.job" .) -}}
{{- $relays := printf "job=%q" (print (include "smg.job" .) "-relay") -}}
{{- $pod := "{{ $labels.pod }}" -}}
{{- $rank := "{{ $labels.dp_rank }}" -}}
{{- $duration := "{{ $value | humanizeDuration }}" -}}
{{- $count := "{{ $value }}" -}}
{{- $share := "{{ $value | humanizePercentage }}" -}}

SmgServicerRankStalled:
  severity: warning
  summary: Rank {{ $rank }} of {{ $pod }} makes no progress, so the pod is not ready.
  expr: smg_servicer_scheduler_state{ {{- $job }}, state="stalled"} == 1
  for: {{ int $limits.stalledSeconds }}s

# A counter, so stalls between two scrapes count. Ranks that stall together count once.
SmgServicerReplicaFlapping:
  severity: warning
  summary: Pod {{ $pod }} stalled {{ $count }} times within the last 30 minutes.
  expr: >-
    round(max without (dp_rank) (increase(smg_servicer_scheduler_stalls_total{ {{- $job }}}[30m])))
    >= {{ int $limits.stalls }}

# It looks back, because the restart that follows would clear it before anyone had seen it.
SmgServicerRankHung:
  severity: critical
  summary: Rank {{ $rank }} of {{ $pod }} was {{ "{{ $labels.state }}" }} within the last 10 minutes.
  expr: max_over_time(smg_servicer_scheduler_state{ {{- $job }}, state=~"hung|dead"}[10m]) == 1

# At two thirds of the start-up timeout, so that it comes before the kubelet's restart.
SmgServicerLoadingStuck:
  severity: warning
  summary: Pod {{ $pod }} has been loading its model for {{ $duration }}.
  expr: >-
    smg_servicer_phase_age_seconds{ {{- $job }}} > {{ div (mul .Values.health.startupTimeoutSeconds 2) 3 }}
    and ignoring (phase) smg_servicer_phase{ {{- $job }}, phase="loading"} == 1

SmgServicerWarmupStuck:
  severity: warning
  summary: Pod {{ $pod }} has been warming up for {{ $duration }}.
  expr: >-
    smg_servicer_phase_age_seconds{ {{- $job }}} > {{ int $limits.warmupSeconds }}
    and ignoring (phase) smg_servicer_phase{ {{- $job }}, phase="warming"} == 1

SmgServicerShmNearlyFull:
  severity: warning
  summary: /dev/shm of {{ $pod }} is {{ $share }} full.
  expr: >-
    1 - smg_servicer_shm_free_bytes{ {{- $job }}} / smg_servicer_shm_size_bytes{ {{- $job }}}
    > {{ $limits.shmUsedRatio }}
  for: 5m

SmgServicerWorkerRestarts:
  severity: warning
  summary: A worker process of {{ $pod }} died within the last 15 minutes.
  expr: increase(smg_servicer_worker_restarts_total{ {{- $job }}}[15m]) > 0

# Rounded, since increase() extrapolates. The hour is that of the server's own limit.
SmgServicerEngineRestarts:
  severity: warning
  summary: The engine in {{ $pod }} crashed or hung {{ $count }} times within the last hour.
  expr: >-
    round(sum without (cause) (increase(smg_servicer_engine_restarts_total{ {{- $job }}, cause=~"crash|hang"}[1h])))
    >= {{ int $limits.engineRestarts }}

SmgServicerRequestQuarantined:
  severity: warning
  summary: A request crashed or hung the engine in {{ $pod }} within the last 15 minutes.
  expr: increase(smg_servicer_requests_quarantined_total{ {{- $job }}}[15m]) > 0

# These never end a server, though each keeps all its requests waiting for a load.
SmgServicerManyCrashingRequests:
  severity: critical
  summary: Requests have cost {{ $pod }} {{ $count }} engine restarts within the last hour.
  expr: >-
    round(increase(smg_servicer_engine_restarts_given_back_total{ {{- $job }}}[1h]))
    >= {{ int $limits.restartsGivenBack }}

# The server waits for one scrape before it exits. It looks back past the load that follows.
SmgServicerNodeSuspected:
  severity: critical
  summary: The engine in {{ $pod }} kept failing with no request to blame, so check node {{ "{{ $labels.node }}" }}.
  expr: max_over_time(smg_servicer_node_suspected{ {{- $job }}}[1h]) == 1

# Neither has a time limit, and the GPUs stay taken.
SmgServicerOutOfRotation:
  severity: warning
  summary: Pod {{ $pod }} has been left cordoned or paused.
  expr: smg_servicer_cordoned{ {{- $job }}} + smg_servicer_paused{ {{- $job }}} > 0
  for: {{ int $limits.outOfRotationSeconds }}s

# A server that cannot restart its engine exits at once, so a scrape seldom sees the dead rank.
SmgServicerServerRestarts:
  severity: warning
  summary: The server in {{ $pod }} restarted within the last 15 minutes.
  expr: >-
    count without (instance_id) (
    count without (model, version) (count_over_time(smg_servicer_info{ {{- $job }}}[15m]))
    ) > 1

# A recreated group has new pods under the old names. Two rollouts also make three starts, but the
# pod has then served since the first.
SmgServicerStartsFailing:
  severity: critical
  summary: Pod {{ $pod }} has started {{ $count }} times without coming to serve.
  expr: >-
    count by (job, pod) (count by (job, pod, instance_id) (
    count_over_time(smg_servicer_info{ {{- $job }}}[{{ mul .Values.health.startupTimeoutSeconds 3 }}s])
    )) >= 3
    unless on (pod) max_over_time(smg_servicer_health_serving{ {{- $job }}, service="startup"}[{{ int .Values.health.startupTimeoutSeconds }}s]) == 1
    and on (pod) count_over_time(smg_servicer_info{ {{- $job }}}[10m])

# With tries that the router made good elsewhere: this one is about a pod, and not about clients.
SmgServicerErrorRate:
  severity: critical
  summary: Pod {{ $pod }} fails {{ $share }} of its requests.
  expr: >-
    sum without (outcome) (rate(smg_servicer_requests_total{ {{- $job }}, outcome=~"failed|refused|abandoned"}[5m]))
    / sum without (outcome) (rate(smg_servicer_requests_total{ {{- $job }}}[5m]))
    > {{ $limits.errorRatio }}
  for: 5m

# The router tries a request again that is handed back to it.
SmgServicerRelayStreamsLost:
  severity: critical
  summary: The relay in {{ $pod }} could not move {{ $count }} streams within the last 15 minutes ({{ "{{ $labels.cause }}" }}).
  expr: round(increase(smg_servicer_relay_streams_lost_total{ {{- $relays }}, cause!="handed_back"}[15m])) > 0

SmgServicerRelayStreamsWaiting:
  severity: warning
  summary: The relay in {{ $pod }} has {{ $count }} streams that wait for a replica.
  expr: smg_servicer_relay_streams_waiting{ {{- $relays }}} > 0
  for: 2m

SmgServicerRelayMemoryFull:
  severity: warning
  summary: The relay in {{ $pod }} left streams unprotected within the last 15 minutes.
  expr: increase(smg_servicer_relay_streams_unprotected_total{ {{- $relays }}}[15m]) > 0

SmgServicerRelayRestarts:
  severity: critical
  summary: The relay in {{ $pod }}, or one of its processes, restarted within the last 15 minutes.
  expr: >-
    increase(smg_servicer_relay_carrier_restarts_total{ {{- $relays }}}[15m]) > 0
    or changes(smg_servicer_relay_start_time_seconds{ {{- $relays }}}[15m]) > 0

SmgServicerTargetMissing:
  severity: critical
  summary: Prometheus cannot scrape {{ `{{ or $labels.pod "any pod" }} of {{ $labels.job }}` }}.
  expr: up{ {{- $job }}} == 0{{ if or .Values.replicas .Values.autoscaling.enabled }} or absent(up{ {{- $job }}}){{ end }}
  for: 10m
{{- end -}}
