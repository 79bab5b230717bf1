domain: test
descriptors:
  - { key: once, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d } }
  - { key: many, rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d } }
  - { key: bucket, rate_limit: { algorithm: token_bucket, limit: 10, per: 1s } }
  - { key: window, rate_limit: { algorithm: fixed_window, limit: 10, per: 1s } }
  - { key: errs, rate_limit: { algorithm: gcra, limit: 1, per: 1d, on_store_failure: error, store: away } }
  - { key: shut, rate_limit: { algorithm: gcra, limit: 1, per: 1d, on_store_failure: closed, store: away } }
  - { key: queue, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 500ms, max_delay: 1m } }
  - { key: slow, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }
  - { key: stream, rate_limit: { algorithm: concurrency, limit: 1, hold: 2s } }
  - { key: streams, rate_limit: { algorithm: concurrency, limit: 2, hold: 2s } }
  - { key: slots, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, on_store_failure: closed } }
  - { key: adaptive, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, adaptive: { latency: 50m } } }
  - { key: provider, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, pausable: true } }
  - key: redis
    rate_limit: &spend { algorithm: fixed_window, limit: 1000000, per: 365d, cost: { output: 1 }, hold: 1h, on_store_failure: closed }
  - { key: postgres, rate_limit: { <<: *spend, store: ledger } }
