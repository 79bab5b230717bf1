# penstock test --config config/billing config/billing/tests
tests:
  - name: an unknown plan is the free one, and an upgrade keeps what was spent
    start: 2027-02-27T00:00:00Z
    steps:
      - { call: "saas plan=gold,org=acme,since=2026-01-31", times: 1001, allowed: 1000, retry_after: 1d }
      - { call: "saas plan=pro,org=acme,since=2026-01-31" }
      - { wait: 1d }
      - { call: "saas plan=free,org=acme,since=2026-01-31", remaining: 999 }

  - name: a key that overspends is stopped, and the rest of its team is not
    steps:
      - { call: "llm org=acme,since=2023-06-01,team=search,key=k1", id: long }
      - { settle: long, amounts: { input_tokens: 3000000, output_tokens: 70000 } }
      - { wait: 10m }
      - { call: "llm org=acme,since=2023-06-01,team=search,key=k1", denied_by: key-spend, retry_after: 23h50m }
      - call: llm org=acme,since=2023-06-01,team=search,key=k2
        amounts: { input_tokens: 1000, output_tokens: 4000 }
        remaining: 76000
