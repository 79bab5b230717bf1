# A starter policy. Check it with `penstock validate FILE`, serve it with
# `penstock serve --config FILE`.
#
# A caller sends a domain and descriptors. A descriptor is a list of key=value entries, matched
# against these rules level by level. One that matches no rule is allowed.
domain: api

# One caller has one budget, however it is spelt: with any port, anywhere in its IPv6 /64, in any
# letter case.
keys:
  route: { type: path }
  remote_address: { type: address }
  account: { type: caseless }

# Limits that several rules can use by name.
policies:
  # Never more than 3 attempts in any 15 minutes, and none while Redis is away.
  login: { algorithm: sliding_log, limit: 3, per: 15m, on_store_failure: closed }

descriptors:
  # Each client address may send bursts of 100, then 10 requests a second.
  - key: remote_address
    rate_limit: { name: per-address, algorithm: token_bucket, limit: 10, per: 1s, burst: 100 }

  # A more specific rule wins: the internal network is not limited.
  - key: remote_address
    cidr: 10.0.0.0/8
    rate_limit: { unlimited: true }

  # Matches [route=/login, account=ANY]. Each account has its own budget.
  - key: route
    value: /login
    descriptors:
      - key: account
        policy: login

  # Both limits must pass, and a denied call is charged to neither.
  - key: api_key
    redact: true # the log shows a digest of the key
    rate_limits:
      - { name: burst, algorithm: token_bucket, limit: 2, per: 1s, burst: 120 }
      - { name: daily, algorithm: fixed_window, limit: 50000, per: 1d }

# How a request through nginx, Caddy or Traefik becomes those descriptors. Envoy makes its own.
requests:
  - { remote_address: $address }
  - { route: $path, account: $header.x-account }
  - { api_key: $header.x-api-key }
