# Alert rules for Prometheus. The first expects the job to be named lookaside.
# Remove the second where --busy-poll is used.
groups:
  - name: lookaside
    rules:
      - alert: LookasideDown
        expr: up{job="lookaside"} == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer scrapes" }
      - alert: LookasideCoreSaturated
        expr: rate(lookaside_core_cpu_seconds_total[5m]) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Core {{ $labels.core }} of {{ $labels.instance }} is over 90% busy" }
      - alert: LookasideSlow
        expr: histogram_quantile(0.99, rate(lookaside_service_duration_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} takes over 10 ms for one input in a hundred" }
      - alert: LookasideConnectionsRefused
        expr: increase(lookaside_rejected_connections_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has reached -c" }
      - alert: LookasideOutOfMemory
        expr: increase(lookaside_stores_without_memory_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} refuses stores for lack of memory" }
      - alert: LookasideLoginsFailing
        expr: rate(lookaside_failed_logins_total[5m]) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Clients of {{ $labels.instance }} have a wrong password" }
      - alert: LookasideServerDown
        expr: lookaside_router_server_up == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot use {{ $labels.server }}" }
      - alert: LookasideSpoolDeep
        expr: lookaside_router_server_spool_depth > 500000
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.server }} will be flushed if it misses many more deletes" }
      - alert: LookasideReloadRefused
        expr: increase(lookaside_router_config_failures_total[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} runs on an older file than it was given" }
      - alert: LookasidePipelineBehind
        expr: lookaside_pipeline_lag_seconds > 10
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The caches of {{ $labels.instance }} are serving old values, or missing" }
      - alert: LookasideKeysSuspended
        expr: lookaside_pipeline_suspended_rules > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Some keys always miss on {{ $labels.instance }}, whose log names the fix" }
      - alert: LookasideLogLost
        expr: increase(lookaside_pipeline_gaps_total[10m]) + increase(lookaside_pipeline_overruns_total[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has deleted whole families of keys for changes that it could not read" }
      - alert: LookasideDeleteIneffective
        expr: increase(lookaside_monitor_left_copies_total{after="60s"}[10m]) > 0
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} found a copy a minute after its delete" }
      - alert: LookasideMonitorBlind
        expr: rate(lookaside_monitor_unanswered_total[10m]) / rate(lookaside_monitor_looks_total[10m]) > 0.2
        labels: { severity: warning }
        annotations: { summary: "Servers answer the monitor of {{ $labels.instance }} too late to be checked" }
