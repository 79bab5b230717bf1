# Recipes that need no database: see docs/metering.md and docs/quotas.md.
domain: recipes

# Otherwise each way to capitalise a name would have five guesses of its own.
keys:
  login: { type: caseless }

descriptors:
  # Five failed logins in 15 minutes. Reserve each attempt, and settle a successful one at 0.
  - key: login
    redact: true
    rate_limit: { name: failures, algorithm: sliding_log, limit: 5, per: 15m, hold: 1m, on_store_failure: closed }

  # One budget for each customer and calendar month, judged by the plan that the call names.
  # A plan with no rule of its own, such as a misspelt one, is the free one.
  - key: plan
    descriptors:
      - key: customer
        rate_limit: &monthly
          name: monthly
          algorithm: fixed_window
          limit: 1000
          calendar: month
          timezone: America/New_York
          budget: monthly
          by: [customer]
  - key: plan
    value: pro
    descriptors:
      - key: customer
        rate_limit: { <<: *monthly, limit: 100000 }
