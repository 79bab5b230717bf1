# The policy for the clients' benchmarks: see docs/performance.md.
domain: bench
descriptors:
  - { key: user, rate_limit: { algorithm: fixed_window, limit: 1000000000, per: 365d } }
