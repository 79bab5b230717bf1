# Paid plans: one hourly budget for each customer, whichever rule draws on it.
domain: plans
headers: [draft_10, x_ratelimit]

keys:
  route: { type: path }

descriptors:
  # Rules that name the same `budget` spend it together, each judging by its own `limit`. So a
  # customer who upgrades keeps what was spent, and gets the larger allowance at once.
  # A plan with no rule of its own, such as a misspelt one, is the free one.
  - key: plan
    descriptors:
      - key: customer
        rate_limit: &hourly
          name: hourly
          algorithm: sliding_counter
          limit: 100
          per: 1h
          budget: hourly
          by: [customer]
        descriptors:
          # A descriptor must end on a rule's own level, so one with a route needs a rule too.
          - { key: route, rate_limit: *hourly }

  - key: plan
    value: pro
    descriptors:
      - key: customer
        rate_limits:
          - { <<: *hourly, limit: 5000 }
          # A limit on trial: counted and logged beside the live one, but it denies nothing.
          - { name: smoother, algorithm: gcra, limit: 5, per: 1s, burst: 50, shadow_mode: true }
        descriptors:
          # [plan=pro, customer=ANY, route=/export/...] pays 50 from the same budget.
          - key: route
            regex: /export/(csv|pdf)
            rate_limit: { <<: *hourly, limit: 5000, cost: 50 }
          - { key: route, rate_limit: { <<: *hourly, limit: 5000 } }
