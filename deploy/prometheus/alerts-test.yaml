# promtool test rules deploy/prometheus/alerts-test.yaml
rule_files: [alerts.yaml]

tests:
  - name: small troubles and brief ones raise nothing
    interval: 1m
    input_series:
      - { series: 'up{job="penstock", instance="a"}', values: 1x30 }
      - { series: 'up{job="penstock", instance="b"}', values: 0x30 }
      - { series: penstock_store_up, values: 1x9 0 1x19 }
      - { series: 'penstock_decisions_total{result="denied"}', values: 0+1000x30 }
      - { series: 'penstock_decisions_total{result="degraded"}', values: 0+5x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.01"}', values: 0+995x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.015"}', values: 0+1000x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: penstock_config_last_reload_successful, values: 1x9 0 0 1x18 }
      - { series: 'penstock_tls_reloads_total{result="success"}', values: 0+1x30 }
      - { series: 'penstock_tls_reloads_total{result="failure"}', values: 1x30 }
      - { series: penstock_shed_total, values: 0x9 1x20 }
      - { series: penstock_lost_charges_total, values: 0x9 1x20 }
      - { series: penstock_memory_evictions_total, values: 0x9 1x20 }
      - { series: penstock_invalid_calls_total, values: 0x9 1x20 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: lasting troubles raise every alert
    interval: 1m
    input_series:
      - { series: 'up{job="penstock", instance="a"}', values: 0x30 }
      - { series: penstock_store_up, values: 0x30 }
      - { series: 'penstock_decisions_total{domain="api", result="allowed"}', values: 0+95x30 }
      - { series: 'penstock_decisions_total{domain="api", result="degraded"}', values: 0+5x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.01"}', values: 0+980x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.015"}', values: 0+1000x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: penstock_config_last_reload_successful, values: 0x30 }
      - { series: 'penstock_tls_reloads_total{result="failure"}', values: 0x9 1x20 }
      - { series: penstock_shed_total, values: 0+1x30 }
      - { series: penstock_lost_charges_total, values: 0+1x30 }
      - { series: penstock_memory_evictions_total, values: 0+1x30 }
      - { series: penstock_invalid_calls_total, values: 0+1x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="PenstockDown"}', value: 1 }
          - { labels: '{alertname="PenstockStoreDown"}', value: 1 }
          - { labels: '{alertname="PenstockDegradedAnswers"}', value: 1 }
          - { labels: '{alertname="PenstockNearDeadline"}', value: 1 }
          - { labels: '{alertname="PenstockPolicyNotLoaded"}', value: 1 }
          - { labels: '{alertname="PenstockCertificateNotLoaded"}', value: 1 }
          - { labels: '{alertname="PenstockShedding"}', value: 1 }
          - { labels: '{alertname="PenstockLosingCharges"}', value: 1 }
          - { labels: '{alertname="PenstockForgettingBudgets"}', value: 1 }
          - { labels: '{alertname="PenstockInvalidCalls"}', value: 1 }
    alert_rule_test:
      - alertname: PenstockDegradedAnswers
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, domain: api }
            exp_annotations: { summary: 5% of decisions in api are made without Redis. }

  - name: no targets at all is down too
    interval: 1m
    promql_expr_test:
      - expr: count(ALERTS{alertname="PenstockDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: "{}", value: 1 }]
