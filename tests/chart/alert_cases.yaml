# For each alert: series with a sample every 15 s or `seconds`, and all that must be firing at given times.
# A series without a job has the release's. Pod a is in trouble; the others are near misses.

SmgServicerRankStalled:
  - series:
      'smg_servicer_scheduler_state{pod="a", dp_rank="0", state="busy"}': 1x20
      'smg_servicer_scheduler_state{pod="a", dp_rank="1", state="stalled"}': 0x3 1x7 0x8
      'smg_servicer_scheduler_state{pod="brief", dp_rank="0", state="stalled"}': 0x4 1 1 0x14
      'smg_servicer_scheduler_state{job="other", pod="b", dp_rank="0", state="stalled"}': 1x20
    firing:
      75s: []
      90s:
        - {pod: a, dp_rank: "1", state: stalled, severity: warning,
           summary: "Rank 1 of a makes no progress, so the pod is not ready."}
      3m: []

SmgServicerReplicaFlapping:
  - series:
      'smg_servicer_scheduler_stalls_total{pod="a", dp_rank="0"}': 0x200
      'smg_servicer_scheduler_stalls_total{pod="a", dp_rank="1"}': 0x7 1x7 2x7 3x176
      # Four ranks that stall together, twice.
      'smg_servicer_scheduler_stalls_total{pod="wide", dp_rank="0"}': 0x7 1x7 2x184
      'smg_servicer_scheduler_stalls_total{pod="wide", dp_rank="1"}': 0x7 1x7 2x184
      'smg_servicer_scheduler_stalls_total{pod="wide", dp_rank="2"}': 0x7 1x7 2x184
      'smg_servicer_scheduler_stalls_total{pod="wide", dp_rank="3"}': 0x7 1x7 2x184
      'smg_servicer_scheduler_stalls_total{pod="restarted", dp_rank="0"}': 9x7 0x192
    firing:
      5m: []
      7m: [{pod: a, severity: warning, summary: Pod a stalled 3 times within the last 30 minutes.}]
      35m: []

SmgServicerRankHung:
  - series:
      'smg_servicer_scheduler_state{pod="a", dp_rank="0", state="hung"}': 0x3 1 stale
      'smg_servicer_scheduler_state{pod="b", dp_rank="0", state="stalled"}': 1x60
    firing:
      45s: []
      9m:
        - {pod: a, dp_rank: "0", state: hung, severity: critical,
           summary: Rank 0 of a was hung within the last 10 minutes.}
      12m: []
  - series:
      'smg_servicer_scheduler_state{pod="a", dp_rank="0", state="dead"}': 0 1
    firing:
      15s:
        - {pod: a, dp_rank: "0", state: dead, severity: critical,
           summary: Rank 0 of a was dead within the last 10 minutes.}

SmgServicerLoadingStuck:
  - series:
      'smg_servicer_phase_age_seconds{pod="a"}': 0+15x100
      'smg_servicer_phase{pod="a", phase="loading"}': 1x100
      'smg_servicer_phase_age_seconds{pod="serving"}': 0+15x100
      'smg_servicer_phase{pod="serving", phase="loading"}': 0x100
      'smg_servicer_phase{pod="serving", phase="serving"}': 1x100
    firing:
      19m: []
      21m: [{pod: a, severity: warning, summary: Pod a has been loading its model for 21m 0s.}]

SmgServicerWarmupStuck:
  - series:
      'smg_servicer_phase_age_seconds{pod="a"}': 0+15x40
      'smg_servicer_phase{pod="a", phase="warming"}': 1x40
      'smg_servicer_phase_age_seconds{pod="loading"}': 0+15x40
      'smg_servicer_phase{pod="loading", phase="loading"}': 1x40
      'smg_servicer_phase{pod="loading", phase="warming"}': 0x40
    firing:
      4m: []
      6m: [{pod: a, severity: warning, summary: Pod a has been warming up for 6m 0s.}]

SmgServicerShmNearlyFull:
  - series:
      'smg_servicer_shm_size_bytes{pod="a"}': 1000x40
      'smg_servicer_shm_free_bytes{pod="a"}': 50x40
      'smg_servicer_shm_size_bytes{pod="b"}': 1000x40
      'smg_servicer_shm_free_bytes{pod="b"}': 150x40
    firing:
      4m: []
      6m: [{pod: a, severity: warning, summary: /dev/shm of a is 95% full.}]

SmgServicerWorkerRestarts:
  - series:
      'smg_servicer_worker_restarts_total{pod="a"}': 0x7 1x80
      'smg_servicer_worker_restarts_total{pod="long ago"}': 3x88
    firing:
      1m: []
      3m:
        - {pod: a, severity: warning,
           summary: A worker process of a died within the last 15 minutes.}
      20m: []

SmgServicerEngineRestarts:
  - series:
      'smg_servicer_engine_restarts_total{pod="a", cause="crash"}': 0x7 1x292
      'smg_servicer_engine_restarts_total{pod="a", cause="hang"}': 0x79 1x220
      'smg_servicer_engine_restarts_total{pod="once", cause="crash"}': 0x7 1x292
      'smg_servicer_engine_restarts_total{pod="once", cause="operator"}': 0x7 5x292
    firing:
      19m: []
      21m:
        - {pod: a, severity: warning,
           summary: The engine in a crashed or hung 2 times within the last hour.}
      65m: []

SmgServicerRequestQuarantined:
  - series:
      'smg_servicer_requests_quarantined_total{pod="a"}': 0x7 1x80
      'smg_servicer_requests_quarantined_total{pod="long ago"}': 2x88
    firing:
      1m: []
      3m:
        - {pod: a, severity: warning,
           summary: A request crashed or hung the engine in a within the last 15 minutes.}
      20m: []

SmgServicerManyCrashingRequests:
  - series:
      'smg_servicer_engine_restarts_given_back_total{pod="a"}': 0x39 2x39 4x39 6x240
      'smg_servicer_engine_restarts_given_back_total{pod="twice"}': 0x39 2x39 4x280
    firing:
      29m: []
      31m:
        - {pod: a, severity: critical,
           summary: Requests have cost a 6 engine restarts within the last hour.}
      75m: []

SmgServicerNodeSuspected:
  - series:
      # One scrape sees it, and the next is of a new container.
      'smg_servicer_node_suspected{pod="a", node="gpu-7"}': 0x3 1 stale 0x260
      'smg_servicer_node_suspected{pod="b", node="gpu-8"}': 0x265
    firing:
      45s: []
      50m:
        - {pod: a, node: gpu-7, severity: critical,
           summary: "The engine in a kept failing with no request to blame, so check node gpu-7."}
      65m: []

SmgServicerOutOfRotation:
  - series:
      'smg_servicer_cordoned{pod="a"}': 1x250
      'smg_servicer_paused{pod="a"}': 0x250
      'smg_servicer_cordoned{pod="also"}': 0x250
      'smg_servicer_paused{pod="also"}': 1x250
      'smg_servicer_cordoned{pod="training"}': 0x250
      'smg_servicer_paused{pod="training"}': 1x120 0 1x128
    firing:
      59m: []
      61m:
        - {pod: a, severity: warning, summary: Pod a has been left cordoned or paused.}
        - {pod: also, severity: warning, summary: Pod also has been left cordoned or paused.}

SmgServicerServerRestarts:
  - series:
      'smg_servicer_info{pod="a", instance_id="1", model="m"}': 1x7 stale
      'smg_servicer_info{pod="a", instance_id="2", model=""}': _x8 1x80
      # The model's name appears once it has loaded.
      'smg_servicer_info{pod="loaded", instance_id="3", model=""}': 1x3 stale
      'smg_servicer_info{pod="loaded", instance_id="3", model="m"}': _x4 1x84
      # A rollout reuses the names of a group's pods, but not their addresses.
      'smg_servicer_info{pod="rolled", instance="old", instance_id="4"}': 1x3 stale
      'smg_servicer_info{pod="rolled", instance="new", instance_id="5"}': _x4 1x84
    firing:
      90s: []
      3m:
        - {pod: a, severity: warning,
           summary: The server in a restarted within the last 15 minutes.}
      20m: []

SmgServicerStartsFailing:
  - series:
      # A group that is recreated every 10 minutes.
      'smg_servicer_info{pod="a", instance="1", instance_id="1"}': 1x39 stale
      'smg_servicer_info{pod="a", instance="2", instance_id="2"}': _x40 1x39 stale
      'smg_servicer_info{pod="a", instance="3", instance_id="3"}': _x80 1x39 stale
      'smg_servicer_info{pod="a", instance="4", instance_id="4"}': _x120 1x79
      'smg_servicer_health_serving{pod="a", instance="4", service="startup"}': _x120 0x39 1x39
      'smg_servicer_info{pod="rolled", instance="5", instance_id="5"}': 1x19 stale
      'smg_servicer_info{pod="rolled", instance="6", instance_id="6"}': _x20 1x59 stale
      'smg_servicer_health_serving{pod="rolled", instance="6", service="startup"}': _x20 0x39 1x19 stale
      'smg_servicer_info{pod="rolled", instance="7", instance_id="7"}': _x80 1x119
      'smg_servicer_health_serving{pod="rolled", instance="7", service="startup"}': _x80 0x39 1x79
    firing:
      19m: []
      21m: [{pod: a, severity: critical, summary: Pod a has started 3 times without coming to serve.}]
      41m: []

SmgServicerErrorRate:
  - series:
      'smg_servicer_requests_total{pod="a", outcome="ok"}': 0+90x40
      'smg_servicer_requests_total{pod="a", outcome="failed"}': 0+5x40
      'smg_servicer_requests_total{pod="a", outcome="abandoned"}': 0+3x40
      'smg_servicer_requests_total{pod="a", outcome="refused"}': 0+2x40
      'smg_servicer_requests_total{pod="few", outcome="ok"}': 0+99x40
      'smg_servicer_requests_total{pod="few", outcome="failed"}': 0+1x40
      'smg_servicer_requests_total{pod="bad input", outcome="failed"}': 0x40
      'smg_servicer_requests_total{pod="bad input", outcome="invalid"}': 0+9x40
      'smg_servicer_requests_total{pod="bad input", outcome="cancelled"}': 0+9x40
      'smg_servicer_requests_total{pod="loading", outcome="failed"}': 0x40
    firing:
      4m: []
      7m: [{pod: a, severity: critical, summary: Pod a fails 10% of its requests.}]

SmgServicerNoReadyReplica:
  - series:
      'smg_servicer_health_serving{instance="a", service="readiness"}': 1x19 0x19 1x9
      'smg_servicer_health_serving{instance="a", service="liveness"}': 1x49
      'smg_servicer_warmup_steps_done{instance="a", worker="0"}': 1x49
      'smg_servicer_health_serving{instance="follower", service="readiness"}': 1x49
    firing:
      6m: []
      8m: &no_replica [{severity: critical, summary: No replica of models/smg-x is ready.}]
      11m: []
  - series: {}
    firing: {3m: *no_replica, 110m: *no_replica}

SmgServicerNoRouter:
  - series:
      'smg_servicer_health_serving{instance="a", service="readiness"}': 1x39 0x20
      'smg_servicer_warmup_steps_done{instance="a", worker="0"}': 1x60
      'up{job="models/smg-x-router", instance="r"}': 1x60
      'up{job="models/smg-x-router", instance="down"}': 0x60
      'smg_worker_health{job="models/smg-x-router", instance="r"}': 1x19 0x40
    firing:
      6m: []
      8m: &no_router
        - {severity: critical,
           summary: "No router of models/smg-x is running, or none reaches a ready replica."}
      # With no ready replica, the router is not at fault.
      14m: []
  - series: {}
    firing: {3m: *no_router, 110m: *no_router}

SmgServicerAvailabilityBurnFast:
  - series:
      'up{job="models/smg-x-router", instance="r"}': 1x400
      'smg_http_responses_total{job="models/smg-x-router", instance="r", path="/v1/chat/completions"}': 0+10x400
      'smg_http_responses_total{job="models/smg-x-router", instance="r", path="/v1/models"}': 0+900x400
      # After half an hour, every client gives up for 5 minutes.
      'up{instance="a"}': 1x400
      'smg_servicer_requests_total{instance="a", outcome="abandoned"}': 0x120 10+10x19 200x260
    firing:
      30m: []
      36m:
        - {severity: critical,
           summary: "200 requests to models/smg-x have failed, far more than the objective allows."}
      70m: []
  # Four failures are too few, though they are all that there was.
  - series:
      'up{job="models/smg-x-router", instance="r"}': 1x20
      'smg_http_responses_total{job="models/smg-x-router", instance="r", path="/generate"}': _x4 4x15
      'smg_router_request_errors_total{job="models/smg-x-router", instance="r", error_type="unavailable"}': _x4 4x15
    firing: {4m: []}

SmgServicerAvailabilityBurnSlow:
  - seconds: 60
    series:
      'up{job="models/smg-x-router", instance="r"}': 1x100
      'smg_http_responses_total{job="models/smg-x-router", instance="r", path="/generate"}': 0+100x100
      'smg_router_request_errors_total{job="models/smg-x-router", instance="r", error_type="backend_error"}': 0+3x100
      'smg_worker_retries_total{job="models/smg-x-router", instance="r"}': 0+2x100
    firing:
      60m: []
      81m:
        - {severity: warning,
           summary: "80 requests to models/smg-x have failed, more than the objective allows."}

SmgServicerLatencyBurnFast:
  - series:
      'up{instance="a"}': 1x100
      'smg_servicer_time_to_first_output_seconds_count{instance="a"}': 0+10x100
      'smg_servicer_time_to_first_output_seconds_bucket{instance="a", le="0.5"}': 0x100
      'smg_servicer_time_to_first_output_seconds_bucket{instance="a", le="5.0"}': 0+10x40 400x59
    firing:
      10m: []
      20m:
        - {severity: critical,
           summary: "390 requests to models/smg-x were slow to start, far more than the objective allows."}

SmgServicerLatencyBurnSlow:
  - seconds: 60
    series:
      'up{instance="a"}': 1x100
      'smg_servicer_time_to_first_output_seconds_count{instance="a"}': 0+10x100
      'smg_servicer_time_to_first_output_seconds_bucket{instance="a", le="5"}': 0+9x100
    firing:
      60m: []
      81m:
        - {severity: warning,
           summary: "80 requests to models/smg-x were slow to start, more than the objective allows."}

SmgServicerTargetMissing:
  - series:
      'up{pod="a"}': 0x60
      'up{pod="b"}': 1x60
    firing:
      9m: []
      11m: [{pod: a, severity: critical, summary: Prometheus cannot scrape a of models/smg-x.}]
  - series:
      'up{job="other", pod="b"}': 1x60
    firing:
      9m: []
      11m: [{severity: critical, summary: Prometheus cannot scrape any pod of models/smg-x.}]

SmgServicerRelayStreamsLost:
  - series:
      'smg_servicer_relay_streams_lost_total{job="models/smg-x-relay", pod="a", cause="no_sibling"}': 0x7 3x92
      'smg_servicer_relay_streams_lost_total{job="models/smg-x-relay", pod="a", cause="handed_back"}': 0x7 9x92
    firing:
      1m: []
      15m:
        - {job: models/smg-x-relay, pod: a, cause: no_sibling, severity: critical,
           summary: The relay in a could not move 3 streams within the last 15 minutes (no_sibling).}
      20m: []

SmgServicerRelayStreamsWaiting:
  - series:
      'smg_servicer_relay_streams_waiting{job="models/smg-x-relay", pod="a"}': 0 5x12 0x6
      'smg_servicer_relay_streams_waiting{job="models/smg-x-relay", pod="paced"}': 0 200 90 0x16
    firing:
      2m: []
      3m:
        - {job: models/smg-x-relay, pod: a, severity: warning,
           summary: The relay in a has 5 streams that wait for a replica.}
      4m: []

SmgServicerRelayMemoryFull:
  - series:
      'smg_servicer_relay_streams_unprotected_total{job="models/smg-x-relay", pod="a"}': 0x7 1x92
    firing:
      1m: []
      5m:
        - {job: models/smg-x-relay, pod: a, severity: warning,
           summary: The relay in a left streams unprotected within the last 15 minutes.}
      20m: []

SmgServicerRelayRestarts:
  - series:
      'smg_servicer_relay_carrier_restarts_total{job="models/smg-x-relay", pod="a"}': 0x7 1x92
      'smg_servicer_relay_start_time_seconds{job="models/smg-x-relay", pod="b"}': 100x7 220x92
      'smg_servicer_relay_start_time_seconds{job="models/smg-x-relay", pod="new"}': _x7 220x92
    firing:
      1m: []
      5m:
        - {job: models/smg-x-relay, pod: a, severity: critical,
           summary: "The relay in a, or one of its processes, restarted within the last 15 minutes."}
        - {job: models/smg-x-relay, pod: b, severity: critical,
           summary: "The relay in b, or one of its processes, restarted within the last 15 minutes."}
      20m: []
