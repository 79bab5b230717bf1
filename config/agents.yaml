# Meters LLM traffic for each agent session: see docs/metering.md.
domain: agents

keys:
  remote_address: { type: address }

policies:
  # `cost: 1` makes a call pay one, whatever its token estimate.
  requests: { algorithm: token_bucket, limit: 60, per: 1m, cost: 1, budget: requests, by: [agent_session] }
  # The estimate is reserved when a call starts, and replaced by the actual cost when it is settled.
  tokens: { algorithm: fixed_window, limit: 2000000, calendar: day, hold: 10m, by: [agent_session] }
  streams: { algorithm: concurrency, limit: 4, hold: 10m, by: [agent_session] }

descriptors:
  # An interactive call is refused at once when any of the three is spent.
  - key: agent_session
    policy: [requests, tokens, streams]
    descriptors:
      # A batch call shares the session's tokens and streams, and waits its turn.
      - key: lane
        value: batch
        policy: [tokens, streams]
        rate_limit: { name: pace, algorithm: leaky_bucket, limit: 5, per: 1s, max_delay: 20s, cost: 1 }
      # A lane with no rule of its own, such as a misspelt one, is interactive.
      - key: lane
        policy: [requests, tokens, streams]

  # A client that makes up new sessions gets no more than ten of them would.
  - key: remote_address
    rate_limits:
      - { name: address-requests, algorithm: token_bucket, limit: 600, per: 1m, cost: 1 }
      - { name: address-tokens, algorithm: fixed_window, limit: 20000000, calendar: day, hold: 10m }
