# Smooths batch traffic instead of refusing it: each call's answer is held until its turn.
domain: jobs

descriptors:
  # 50 calls a second leave the queue. A call that would wait over 2 s, or past its own deadline,
  # is denied and takes no place. deploy/envoy-queue.yaml gives Envoy the patience for this.
  - key: batch_job
    rate_limit: { name: queue, algorithm: leaky_bucket, limit: 50, per: 1s, max_delay: 2s }
