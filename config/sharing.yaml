# One provider's quota shared among tenants, and a fragile service kept on its feet: see docs/sharing.md.
domain: sharing
descriptors:
  # Every tenant draws on one pool. Under contention acme gets three times another greedy tenant's share.
  - key: tenant
    rate_limit: &provider
      { name: provider, algorithm: token_bucket, limit: 1000000, per: 1m, budget: provider, by: [], fair: [tenant] }
  - key: tenant
    value: acme
    rate_limit: { <<: *provider, weight: 3 }

  # Each service gets as many calls at once as it can answer in 250 ms. Batch calls are shed first.
  - key: service
    rate_limit: &capacity
      name: capacity
      algorithm: concurrency
      limit: 200
      hold: 1m
      budget: capacity
      by: [service]
      adaptive: { min: 5, latency: 250ms }
    descriptors:
      # Any lane counts as batch, so that a misspelt one does not go unlimited.
      - key: lane
        rate_limit: { <<: *capacity, limit: 120, adaptive: { min: 1, latency: 250ms } }

  # A provider allows so many calls at once. Its 429s lower the limit, and their Retry-After pauses every caller.
  - key: provider
    rate_limit:
      name: provider-calls
      algorithm: concurrency
      limit: 100
      hold: 2m
      adaptive: { latency: 20s, overloaded: [429, 503, 504] }
      pausable: true
