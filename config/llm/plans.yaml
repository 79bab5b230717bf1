# An LLM service with three plans and four models: see docs/billing.md.
# Money is in millionths of a dollar, so a price for a million tokens is also the weight of one.
domain: inference
refunds: false

# `input_tokens` includes `cached_tokens`, so the weight of a cached token is its discount.
prices:
  models:
    key: model
    rows:
      - { value: large, cost: { input_tokens: 3, cached_tokens: -2.7, output_tokens: 15 } }
      - value: large
        above: { input_tokens: 200000 }
        cost: { input_tokens: 6, cached_tokens: -5.4, output_tokens: 22.5 }
      - { value: small, cost: { input_tokens: 0.25, cached_tokens: -0.225, output_tokens: 1.25 } }
      - { value: embed, cost: { input_tokens: 0.02 } }
      - { value: local, cost: {} }

# A call's descriptor is plan=PLAN,org=ORG,model=MODEL.
descriptors:
  # With no plan, or an unknown one, an organisation spends only the credit that it has bought.
  - key: plan
    descriptors:
      - key: org
        descriptors:
          - key: model
            rate_limits:
              # The plans share this budget, so an upgrade keeps its usage and its credit.
              - &spend
                name: spend
                algorithm: fixed_window
                limit: 0
                calendar: month
                prices: models
                hold: 10m
                budget: spend
                by: [org]
                store: ledger
                notify: [80%, 100%]
              # This protects the models, and stays in the default store.
              - &requests { name: requests, algorithm: token_bucket, limit: 60, per: 1m, budget: requests, by: [org] }

  # $50 a month.
  - key: plan
    value: pro
    descriptors:
      - key: org
        descriptors:
          - key: model
            rate_limits: [{ <<: *spend, limit: 50000000 }, { <<: *requests, limit: 600 }]

  # $2,000 a month.
  - key: plan
    value: scale
    descriptors:
      - key: org
        descriptors:
          - key: model
            rate_limits: [{ <<: *spend, limit: 2000000000 }, { <<: *requests, limit: 3000 }]
