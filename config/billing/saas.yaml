# Paid plans with a monthly quota that can be billed by: see docs/quotas.md.
domain: saas
refunds: false

descriptors:
  # A plan with no rule of its own, such as a misspelt one, gets the free allowance.
  - key: plan
    descriptors:
      - key: org
        descriptors:
          - key: since
            rate_limit: &monthly
              name: monthly
              algorithm: fixed_window
              limit: 1000
              calendar: month
              anchor: { key: since }
              budget: monthly
              by: [org]
              store: ledger
              on_store_failure: closed # nothing is admitted that cannot be billed

  - key: plan
    value: pro
    descriptors:
      - key: org
        descriptors:
          - key: since
            rate_limits:
              - { <<: *monthly, limit: 100000 }
              - { name: burst, algorithm: token_bucket, limit: 100, per: 1s, burst: 5000, by: [org] }
