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
      - { series: 'penstock_limit_decisions_total{result="denied", degraded="false"}', values: 0+1000x30 }
      - { series: 'penstock_limit_decisions_total{result="denied", degraded="true"}', values: 0+5x30 }
      - { series: 'penstock_decisions_total{result="degraded"}', values: 0+5x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.01"}', values: 0+995x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.015"}', values: 0+1000x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: penstock_config_last_reload_successful, values: 1x9 0 0 1x18 }
      - { series: 'penstock_tls_reloads_total{result="success"}', values: 0+1x30 }
      - { series: 'penstock_tls_reloads_total{result="failure"}', values: 1x30 }
      - { series: penstock_callers_last_reload_successful, values: 1x9 0 0 1x18 }
      - { series: penstock_refused_total, values: 0x30 }
      - { series: penstock_shed_total, values: 0x9 1x20 }
      - { series: penstock_store_full, values: 0x9 1 0x19 }
      - { series: penstock_store_losses_total, values: 0x30 }
      - { series: penstock_store_failures_total, values: 0x30 }
      - { series: penstock_lost_charges_total, values: 0x30 }
      # A rollout of ten minutes, beside another installation.
      - { series: 'penstock_policy_info{service="one", instance="a", hash="old"}', values: 1x14 stale }
      - { series: 'penstock_policy_info{service="one", instance="b", hash="new"}', values: _x5 1x25 }
      - { series: 'penstock_policy_info{service="two", instance="c", hash="other"}', values: 1x30 }
      - { series: penstock_memory_evictions_total, values: 0x9 1x20 }
      - { series: penstock_invalid_calls_total, values: 0x9 1x20 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: [] }

  - name: lasting troubles raise every alert
    interval: 1m
    input_series:
      - { series: 'up{job="penstock", instance="a"}', values: 0x30 }
      - { series: penstock_store_up, values: 0x30 }
      - { series: penstock_store_full, values: 1x30 }
      - { series: penstock_store_losses_total, values: 0x9 1x20 }
      - { series: penstock_store_failures_total, values: 0+5x30 }
      - { series: 'penstock_policy_info{instance="a", hash="old"}', values: 1x30 }
      - { series: 'penstock_policy_info{instance="b", hash="new"}', values: 1x30 }
      - { series: 'penstock_limit_decisions_total{name="login", result="denied", degraded="true"}', values: 0+5x30 }
      - { series: 'penstock_decisions_total{domain="api", result="allowed"}', values: 0+95x30 }
      - { series: 'penstock_decisions_total{domain="api", result="degraded"}', values: 0+5x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.01"}', values: 0+980x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="0.015"}', values: 0+1000x30 }
      - { series: 'penstock_call_duration_seconds_bucket{le="+Inf"}', values: 0+1000x30 }
      - { series: penstock_config_last_reload_successful, values: 0x30 }
      - { series: 'penstock_tls_reloads_total{result="failure"}', values: 0x9 1x20 }
      - { series: penstock_callers_last_reload_successful, values: 0x30 }
      - { series: penstock_refused_total, values: 0+1x30 }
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
          - { labels: '{alertname="PenstockStoreFull"}', value: 1 }
          - { labels: '{alertname="PenstockStoreLostData"}', value: 1 }
          - { labels: '{alertname="PenstockDegradedAnswers"}', value: 1 }
          - { labels: '{alertname="PenstockDenyingWithoutStore"}', value: 1 }
          - { labels: '{alertname="PenstockStoreMissedCalls"}', value: 1 }
          - { labels: '{alertname="PenstockPoliciesDiffer"}', value: 1 }
          - { labels: '{alertname="PenstockNearDeadline"}', value: 1 }
          - { labels: '{alertname="PenstockPolicyNotLoaded"}', value: 1 }
          - { labels: '{alertname="PenstockCertificateNotLoaded"}', value: 1 }
          - { labels: '{alertname="PenstockCallersNotLoaded"}', value: 1 }
          - { labels: '{alertname="PenstockRefusingCallers"}', value: 1 }
          - { labels: '{alertname="PenstockShedding"}', value: 1 }
          - { labels: '{alertname="PenstockLosingCharges"}', value: 1 }
          - { labels: '{alertname="PenstockForgettingBudgets"}', value: 1 }
          - { labels: '{alertname="PenstockInvalidCalls"}', value: 1 }
    alert_rule_test:
      - alertname: PenstockDegradedAnswers
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, domain: api }
            exp_annotations: { summary: 5% of decisions in api are made without their store. }

  - name: one loss or one burst is enough, names its store, and passes
    interval: 1m
    input_series:
      - { series: 'penstock_store_up{instance="a", store="default"}', values: 1x30 }
      - { series: 'penstock_store_up{instance="a", store="far"}', values: 1x4 0x6 1x18 }
      - { series: 'penstock_store_losses_total{instance="a", store="default"}', values: 0x30 }
      - { series: 'penstock_store_losses_total{instance="a", store="far"}', values: 0x9 1x20 }
      - { series: 'penstock_store_losses_total{instance="b", store="far"}', values: 0x9 1x20 }
      - { series: 'penstock_store_failures_total{instance="a", store="far", cause="timed_out"}', values: 0x9 3x20 }
      # A replica that had counted it before it was first scraped.
      - { series: 'penstock_lost_charges_total{instance="c"}', values: _x10 1x20 }
    alert_rule_test:
      - alertname: PenstockStoreDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, store: far }
            exp_annotations: { summary: a cannot use all of far. Its log says why. }
      - alertname: PenstockStoreLostData
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, store: far }
            exp_annotations: { summary: "far came back empty or older, so budgets admit again what they had spent." }
      - alertname: PenstockStoreMissedCalls
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: info, store: far, cause: timed_out }
            exp_annotations: { summary: "Some calls were answered without far: timed_out." }
      - alertname: PenstockLosingCharges
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: c }
            exp_annotations: { summary: Redis has not confirmed some refunds or costs from c. }
    promql_expr_test:
      - { expr: 'ALERTS{alertname!="PenstockDown"}', eval_time: 30m, exp_samples: [] }

  - name: amounts and dates that are always wrong
    interval: 1m
    input_series:
      - { series: 'up{job="penstock"}', values: 1x30 }
      - { series: penstock_unpriced_amounts_total, values: 0+1x30 }
      - { series: 'penstock_unreadable_anchors_total{domain="saas"}', values: 0+1x30 }
    promql_expr_test:
      - expr: count(ALERTS{alertname=~"PenstockUn(priced|readable).*", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: "{}", value: 2 }]

  - name: no targets at all is down too
    interval: 1m
    promql_expr_test:
      - expr: count(ALERTS{alertname="PenstockDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: "{}", value: 1 }]

  - name: a policy that does not load names its file, if it has one
    interval: 1m
    input_series:
      - { series: 'penstock_config_last_reload_successful{instance="a"}', values: 0x10 }
      - { series: 'penstock_config_broken_file{instance="a", file="orders/limits.yaml"}', values: 1x10 }
      - { series: 'penstock_config_last_reload_successful{instance="b"}', values: 0x10 }
    alert_rule_test:
      - alertname: PenstockPolicyNotLoaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, file: orders/limits.yaml }
            exp_annotations: { summary: "a cannot load orders/limits.yaml, and would not survive a restart." }
          - exp_labels: { severity: warning, instance: b }
            exp_annotations: { summary: "b cannot load its policy, and would not survive a restart." }

  - name: a webhook that is down raises one alert for all replicas, and another once events are dropped
    interval: 1m
    input_series:
      - { series: 'penstock_webhook_backlog_age_seconds{instance="a"}', values: 0+60x30 }
      - { series: 'penstock_webhook_backlog_age_seconds{instance="b"}', values: 0+60x30 }
      - { series: 'penstock_webhook_events_total{instance="a", result="dropped"}', values: 0x19 5x10 }
      - { series: 'penstock_webhook_events_total{instance="b", result="failed"}', values: 0+9x30 }
    promql_expr_test:
      - expr: &webhook count by (alertname) (ALERTS{alertname=~"Penstock(Webhook|Dropping).*", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *webhook
        eval_time: 22m
        exp_samples:
          - { labels: '{alertname="PenstockWebhookBacklog"}', value: 1 }
          - { labels: '{alertname="PenstockDroppingEvents"}', value: 1 }
