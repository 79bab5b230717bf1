# LLM budgets in money for an organisation, its teams and their keys, with token limits beside them:
# see docs/ai-gateways.md. Money is in millionths of a dollar, so a price for each million tokens is
# also the weight of one.
domain: llm
refunds: false

# `key` holds the id of an API key, which bills may show, and not the key itself.
keys:
  key: { secret: false }

policies:
  # $500 a month from the organisation's billing date. Nothing is admitted that cannot be billed.
  org-spend: &spend
    algorithm: fixed_window
    limit: 500000000
    calendar: month
    anchor: { key: since }
    cost: { input_tokens: 3, output_tokens: 15 }
    hold: 10m
    budget: org-spend
    by: [org]
    store: ledger
    on_store_failure: closed
  team-spend: { <<: *spend, limit: 100000000, budget: team-spend, by: [org, team] }
  key-spend: { <<: *spend, limit: 10000000, calendar: day, budget: key-spend, by: [org, team, key] }

  # These protect the provider's rate limits, and stay in the default store.
  input: &tokens
    algorithm: token_bucket
    limit: 400000
    per: 1m
    cost: { input_tokens: 1 }
    hold: 10m
    budget: input
    by: [org]
  output: { <<: *tokens, limit: 80000, cost: { output_tokens: 1 }, budget: output }

descriptors:
  - key: org
    descriptors:
      - key: since
        descriptors:
          - key: team
            descriptors:
              - key: key
                policy: [org-spend, team-spend, key-spend, input, output]
