tests:
  - name: a lone tenant gets the whole burst
    steps:
      - { call: sharing tenant=ada, cost: 10000, times: 101, allowed: 100, shortage: pool }
  - name: a tenant that has had its share waits, and another does not
    steps:
      - { call: sharing tenant=acme, cost: 10000 }
      - { call: sharing tenant=ada, cost: 10000, times: 70, allowed: 65, shortage: share }
      - { call: sharing tenant=acme, cost: 10000 }
  - name: batch calls are shed first, and an overloaded service gets fewer calls
    steps:
      - { call: "sharing service=search,lane=batch", times: 121, allowed: 120, id: batch }
      - { call: sharing service=search, remaining: 79 }
      - { settle: batch, status: 503 }
      - { call: sharing service=search, times: 200, allowed: 105 }
  - name: a 429 from a service lowers nothing
    steps:
      - { call: sharing service=search, times: 200, id: all }
      - { settle: all, status: 429 }
      - { call: sharing service=search, times: 200 }
  - name: an unknown lane is limited like batch
    steps:
      - { call: "sharing service=search,lane=bacth", times: 121, allowed: 120 }
  - name: a provider's Retry-After pauses every caller
    steps:
      - { call: sharing provider=llm, id: refused }
      - { settle: refused, status: 429, pause: 30s }
      - { call: sharing provider=llm, shortage: paused, retry_after: 30s }
      - { wait: 30s }
      - { call: sharing provider=llm }
