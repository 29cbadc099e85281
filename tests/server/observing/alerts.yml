# For `promtool test rules`. All is well for 20 minutes, and then everything goes wrong.
rule_files: [../../../packaging/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="lookaside"}', values: 1x20 0x20 }
      - { series: 'lookaside_core_cpu_seconds_total{core="0"}', values: 0+30x20 660+59x20 }
      - { series: 'lookaside_service_duration_seconds_bucket{le="0.001"}', values: 0+100x20 2000x20 }
      - { series: 'lookaside_service_duration_seconds_bucket{le="0.1"}', values: 0+100x41 }
      - { series: 'lookaside_service_duration_seconds_bucket{le="+Inf"}', values: 0+100x41 }
      - { series: 'lookaside_rejected_connections_total', values: 3x20 4+1x20 }
      - { series: 'lookaside_stores_without_memory_total', values: 3x20 4+1x20 }
      - { series: 'lookaside_failed_logins_total', values: 0+1x20 60+60x20 }
      - { series: 'lookaside_router_server_up{server="s"}', values: 1x20 0x20 }
      - { series: 'lookaside_router_server_spool_depth{server="s"}', values: 10x20 600000x20 }
      - { series: 'lookaside_router_config_failures_total', values: 3x20 4+1x20 }
      - { series: 'lookaside_pipeline_lag_seconds', values: 0.1x20 60+60x20 }
      - { series: 'lookaside_pipeline_gaps_total', values: 3x20 4+1x20 }
      - { series: 'lookaside_pipeline_suspended_rules', values: 0x20 1x20 }
      - { series: 'lookaside_pipeline_overruns_total', values: 0x41 }
      - { series: 'lookaside_monitor_left_copies_total{after="60s"}', values: 3x20 4+1x20 }
      - { series: 'lookaside_monitor_looks_total', values: 0+60x41 }
      - { series: 'lookaside_monitor_unanswered_total', values: 0+1x20 50+30x20 }
    promql_expr_test:
      - { eval_time: 20m, expr: count(ALERTS), exp_samples: [] }
      - eval_time: 40m
        expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        exp_samples: [{ labels: "{}", value: 14 }]
