# penstock test --config config/llm config/llm/tests
tests:
  - name: the models draw on one budget at their own prices, and an upgrade keeps what was spent
    start: 2027-03-31T00:00:00Z
    steps:
      # $30, and then $19.99.
      - { call: "inference plan=pro,org=acme,model=large", amounts: { output_tokens: 2000000 } }
      - { call: "inference plan=pro,org=acme,model=small", amounts: { output_tokens: 15992000 } }
      - call: inference plan=pro,org=acme,model=large
        amounts: { output_tokens: 1000 }
        denied_by: spend
        retry_after: 1d
      - { call: "inference plan=pro,org=acme,model=small", amounts: { output_tokens: 1000 } }
      - { call: "inference plan=scale,org=acme,model=large", amounts: { output_tokens: 130000000 } }
      - { call: "inference plan=scale,org=acme,model=large", amounts: { output_tokens: 1000 }, denied_by: spend }

  - name: a long prompt is priced in the higher tier when it is settled
    steps:
      - { call: "inference plan=pro,org=acme,model=large", amounts: { input_tokens: 1000 }, id: long }
      # $54 at the higher price, and $27 at the lower.
      - { settle: long, amounts: { input_tokens: 9000000 } }
      - { call: "inference plan=pro,org=acme,model=embed", amounts: { input_tokens: 1 }, denied_by: spend }

  - name: with no plan and no credit, only the free model answers
    steps:
      - { call: "inference plan=gold,org=acme,model=small", amounts: { input_tokens: 1 }, denied_by: spend }
      - { call: "inference plan=gold,org=acme,model=local", times: 61, allowed: 60, denied_by: requests }

  - name: a model with no price is denied
    steps:
      - { call: "inference plan=scale,org=acme,model=new", denied_by: spend }
