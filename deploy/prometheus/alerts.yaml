# PenstockDown expects the scrape job to be named `penstock`.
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
          summary: "{{ $labels.instance }} cannot reach all of Redis. Its log says why."

      - alert: PenstockDegradedAnswers
        expr: |
          sum by (namespace, job, domain) (rate(penstock_decisions_total{result="degraded"}[5m]))
            / sum by (namespace, job, domain) (rate(penstock_decisions_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of decisions in {{ $labels.domain }} are made without Redis."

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
        expr: penstock_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves its last good policy, and would not survive a restart."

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
        expr: rate(penstock_lost_charges_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Redis is not confirming refunds or costs from {{ $labels.instance }}."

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
