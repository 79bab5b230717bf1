# PenstockDown expects the scrape job to be named `penstock`. `store` is a label only where there are several.
#
# `increase` misses what a new replica counts before its first scrape. The lines with `unless` see it.
groups:
  - name: penstock
    rules:
      - alert: PenstockDown
        expr: absent(up{job="penstock"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica answers scrapes, so Envoy may be allowing or refusing everything.

      - alert: PenstockStoreDown
        expr: penstock_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use all of {{ or $labels.store `Redis` }}. Its log says why."

      - alert: PenstockStoreFull
        expr: penstock_store_full == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ or $labels.store `Redis` }} is full, so {{ $labels.instance }} decides new budgets by itself."

      - alert: PenstockStoreLostData
        expr: |
          max by (namespace, job, store) (
            increase(penstock_store_losses_total[15m]) > 0
              or (penstock_store_losses_total > 0 unless penstock_store_losses_total offset 15m))
        labels: { severity: critical }
        annotations:
          summary: "{{ or $labels.store `Redis` }} came back empty or older, so budgets admit again what they had spent."

      - alert: PenstockDegradedAnswers
        expr: |
          sum by (namespace, job, domain) (rate(penstock_decisions_total{result="degraded"}[5m]))
            / sum by (namespace, job, domain) (rate(penstock_decisions_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of decisions in {{ $labels.domain }} are made without their store."

      - alert: PenstockDenyingWithoutStore
        expr: |
          sum by (namespace, job, domain, name) (rate(penstock_limit_decisions_total{result="denied", degraded="true"}[2m]))
            / sum by (namespace, job, domain, name) (rate(penstock_limit_decisions_total[2m])) > 0.1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The limit {{ $labels.name }} in {{ $labels.domain }} denies {{ $value | humanizePercentage }} of its calls without its store."

      - alert: PenstockStoreMissedCalls
        # A record of what is too brief or too small for the alerts above. Not worth waking anyone.
        expr: |
          sum by (namespace, job, store, cause) (
            increase(penstock_store_failures_total[5m]) > 0
              or (penstock_store_failures_total > 0 unless penstock_store_failures_total offset 5m))
        labels: { severity: info }
        annotations:
          summary: "Some calls were answered without {{ or $labels.store `Redis` }}: {{ $labels.cause }}."

      - alert: PenstockNearDeadline
        # Penstock stops waiting for Redis at 15 ms of Envoy's 20, so this warns before that.
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, le) (rate(penstock_call_duration_seconds_bucket[5m]))) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of calls take more than half of Envoy's default deadline of 20 ms.

      - alert: PenstockPolicyNotLoaded
        expr: |
          penstock_config_broken_file == 1
            or ignoring (file) penstock_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot load {{ or $labels.file `its policy` }}, and would not survive a restart."

      - alert: PenstockCallersNotLoaded
        expr: penstock_callers_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot load its callers file, and would not survive a restart."

      - alert: PenstockRefusingCallers
        expr: |
          sum by (namespace, job, cause) (
            increase(penstock_refused_total[5m]) > 0
              or (penstock_refused_total > 0 unless penstock_refused_total offset 5m))
        labels: { severity: warning }
        annotations:
          summary: "Callers are refused ({{ $labels.cause }}), and by default Envoy then allows their requests."

      - alert: PenstockPoliciesDiffer
        # `service` keeps two installations in one namespace apart.
        expr: count by (namespace, job, service) (group by (namespace, job, service, hash) (penstock_policy_info)) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Replicas enforce {{ $value }} different policies.

      - alert: PenstockCertificateNotLoaded
        expr: increase(penstock_tls_reloads_total{result="failure"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not load new TLS files, and kept the old ones."

      - alert: PenstockShedding
        expr: rate(penstock_shed_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is turning work away: {{ $labels.cause }}."

      - alert: PenstockLosingCharges
        expr: |
          increase(penstock_lost_charges_total[15m]) > 0
            or (penstock_lost_charges_total > 0 unless penstock_lost_charges_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "{{ or $labels.store `Redis` }} has not confirmed some refunds or costs from {{ $labels.instance }}."

      - alert: PenstockWebhookBacklog
        expr: max by (namespace, job, store) (penstock_webhook_backlog_age_seconds) > 600
        labels: { severity: warning }
        annotations:
          summary: Budget alerts have waited for the webhook for more than ten minutes.

      - alert: PenstockDroppingEvents
        expr: increase(penstock_webhook_events_total{result="dropped"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has dropped budget alerts, because the backlog is at --max-webhook-backlog."

      - alert: PenstockUnpricedAmounts
        expr: sum by (namespace, job) (rate(penstock_unpriced_amounts_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Calls bring amounts that no limit prices, so nothing is charged for them.

      - alert: PenstockUnreadableAnchors
        expr: sum by (namespace, job, domain) (rate(penstock_unreadable_anchors_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Billing dates in {{ $labels.domain }} cannot be read, so those windows follow the plain calendar."

      - alert: PenstockForgettingBudgets
        expr: rate(penstock_memory_evictions_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at --max-keys, and forgets budgets early."

      - alert: PenstockInvalidCalls
        expr: rate(penstock_invalid_calls_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses malformed calls, whose requests Envoy allows by default."
