tests:
  - name: a burst is spread over two seconds, and the rest is denied
    steps:
      - { call: jobs batch_job=j, times: 101, delay: 2s }
      - { call: jobs batch_job=j, denied_by: queue, retry_after: 20ms }
