- name: acquire gives up at once on what cannot pass in time
  steps:
    - connect: { to: [a] }
    - { check: { call: once }, expect: { allowed: true, away: false, used: [1] } }
    - acquire: { call: once, patience: 600 }
      expect: { allowed: false, attempts: 1, retry_after: { from: 80000, to: 86400 } }
    - acquire: { call: bucket*11, patience: 600 }
      expect: { allowed: false, attempts: 1, retry_after: null }
    - { reserve: { call: once }, expect: { allowed: false, away: false } }

- name: a malformed call and unusable settings are errors
  steps:
    - connect: { to: [a], when_away: open }
    - { check: { call: once, domain: "" }, expect: { error: refused } }
    - { connect: { to: ["http://penstock:8081"] }, expect: { error: settings } }
    - { connect: { to: [] }, expect: { error: settings } }
    - { connect: { to: [a], token: "one\ntwo" }, expect: { error: settings } }

- name: a check waits for its turn in a queue
  steps:
    - connect: { to: [a] }
    - repeat: { times: 3, steps: [{ check: { call: queue }, expect: { allowed: true } }] }
      expect: { seconds: { from: 0.99 } }

- name: a check whose reply is lost still waits for its turn
  steps:
    - connect: { to: [relay] }
    - repeat:
        times: 1
        steps:
          - check: { call: queue }
          - lose: 1
          - { reserve: { call: queue postgres, amounts: { output: 100 }, patience: 600 }, expect: { allowed: true } }
      expect: { seconds: { from: 0.45 } }

# Without jitter, fifty callers would make 870 attempts on the bucket.
- name: a crowd does not come back together
  steps:
    - connect: { to: [a] }
    - { crowd: { call: bucket, callers: 50, patience: 600 }, expect: { allowed: 50, attempts: { to: 199 } } }
    - { crowd: { call: window, callers: 50, patience: 600 }, expect: { allowed: 50, attempts: { to: 199 } } }

- name: while the server is away, calls get the chosen answer and few are tried
  steps:
    - kill: a
    - kill: b
    - connect: { to: [a, b], when_away: open, retries: 2 }
    - repeat: { times: 2, steps: [{ check: { call: many }, expect: { allowed: true, away: true, attempts: 2 } }] }
    - repeat: { times: 500, steps: [{ acquire: { call: many, patience: 600 }, expect: { allowed: true, away: true } }] }
      expect: { attempts_less_seconds: { to: 2 } }
    - logged: { gives no answer: 2 }
    - connect: { to: [a, b], retries: 2 }
    - repeat: { times: 4, steps: [{ check: { call: many }, expect: { allowed: false, away: true } }] }
    - repeat: { times: 500, steps: [{ acquire: { call: many, patience: 600 }, expect: { allowed: false, away: true } }] }
      expect: { attempts_less_seconds: { to: 0 } }

- name: a closed client backs off until its breaker opens
  steps:
    - kill: a
    - connect: { to: [a] }
    - { acquire: { call: many, patience: 600 }, expect: { allowed: false, away: true, attempts: 3, retry_after: null } }

- name: a failed store opens no breaker
  steps:
    - connect: { to: [a], when_away: open }
    - repeat: { times: 5, steps: [{ check: { call: errs }, expect: { allowed: true, away: true, attempts: 1 } }] }
    - { check: { call: shut }, expect: { allowed: false, away: false } }
    - logged: { store has failed: 1 }

- name: a check that was not sent goes to another replica
  steps:
    - kill: b
    - connect: { to: [a, b] }
    - repeat: { times: 10, steps: [{ check: { call: many }, expect: { allowed: true, away: false } }] }
    - used: { many: 10 }

- name: a check with no id that may have been charged is not sent again
  steps:
    - connect: { to: [relay] }
    - lose: 1
    - { acquire: { call: many, patience: 600 }, expect: { away: true, attempts: 1 } }
    - used: { many: 1 }

- name: a check that gets no answer in time has the chosen one
  steps:
    - connect: { to: [a], when_away: open, timeout: 0.2 }
    - freeze: a
    - { check: { call: many }, expect: { allowed: true, away: true, attempts: 1 } }

- name: a call that matches no rule is allowed, with one warning
  steps:
    - connect: { to: [a] }
    - repeat: { times: 2, steps: [{ check: { call: many, domain: tset }, expect: { allowed: true } }] }
    - check: { call: many other }
    - logged: { match no rule: 2, tset: 1 }

- name: it speaks mutual TLS
  flags: [--tls-cert-file=$SERVER_CERT, --tls-key-file=$SERVER_KEY, --tls-client-ca-file=$CA]
  steps:
    - connect: { to: [a], tls: true }
    - { check: { call: many }, expect: { allowed: true } }
    - connect: { to: [a] }
    - { check: { call: many }, expect: { away: true } }

- name: it sends a token, and does not take a refusal for an outage
  flags: [--callers-file=$CALLERS]
  steps:
    - connect: { to: [a], token: "open-sesame\n" }
    - { check: { call: many }, expect: { allowed: true } }
    - connect: { to: [a], token: guess, when_away: open }
    - repeat: { times: 5, steps: [{ check: { call: many }, expect: { error: refused } }] }
