# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy server whose clients make mistakes raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="graphreel"}', values: 1x30}
      - {series: graphreel_ready, values: 1x5 0 1x23}
      - {series: graphreel_failures_unstored, values: 0x5 3 0x23}
      - {series: 'graphreel_failures_total{code="Validation"}', values: 0+9x30}
      - {series: 'graphreel_failures_total{code="GraphLaunch"}', values: 0x5 1x24}
      - {series: graphreel_worker_restarts_total, values: 0x5 1x24}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a server with everything wrong raises every other alert
    interval: 1m
    input_series:
      - {series: 'up{job="graphreel"}', values: 1x30}
      - {series: graphreel_ready, values: 0x30}
      - {series: graphreel_pipeline_isolated, values: 1x30}
      - {series: graphreel_worker_restarts_total, values: 0+1x30}
      - {series: graphreel_device_faults_total, values: 0+1x30}
      - {series: graphreel_evictions_total, values: 0+100x30}
      - {series: 'graphreel_failures_total{code="Io"}', values: 0+1x30}
      - {series: 'graphreel_failures_total{code="GraphCapture"}', values: 0+1x30}
      - {series: 'graphreel_failures_total{code="Overloaded"}', values: 0+1x30}
      - {series: 'graphreel_failures_total{code="OutOfMemory"}', values: 0+1x30}
      - {series: 'graphreel_failures_total{code="StateLost"}', values: 0+1x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 10}]

  - name: no server at all
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="GraphreelDown"}', value: 1}]
