# Limits for each team, behind agentgateway.yaml: see docs/ai-gateways.md.
#   penstock serve --config deploy/ai-gateways/agentgateway-policy.yaml
#
# agentgateway reports what a call has used after the call, and ignores the answer. So a limit on tokens or on
# money needs `charge: always`. Without it, a report that does not fit is not charged, and the budget never runs out.
domain: agentgateway

descriptors:
  - key: requests
    rate_limit: { name: requests, algorithm: token_bucket, limit: 60, per: 1m }

  # This is small, so that you can see it deny.
  - key: tokens
    rate_limit: { name: tokens, algorithm: fixed_window, limit: 1000, per: 1d, charge: always }

  # $100 a month, in millionths of a dollar. Add `store: ledger` to report it from PostgreSQL.
  - key: spend
    rate_limit:
      name: spend
      algorithm: fixed_window
      limit: 100000000
      calendar: month
      cost: { input_tokens: 3, output_tokens: 15 }
      charge: always
