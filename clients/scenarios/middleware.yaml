- name: the middleware passes on the server's headers and denial
  steps:
    - connect: { to: [a] }
    - serve: {}
    - { get: /once/ok, expect: { status: 200, ratelimit-remaining: "0" } }
    - get: /once/ok
      expect:
        status: 429
        content-type: application/problem+json
        retry-after: { from: 80000, to: 86400 }
        body: { violated-policies: [once] }

- name: without a server, a closed middleware answers 503 and an open one goes on
  steps:
    - kill: a
    - connect: { to: [a] }
    - serve: {}
    - { get: /many/ok, expect: { status: 503 } }
    - { get: /free/ok, expect: { status: 200 } }
    - connect: { to: [a], when_away: open }
    - serve: {}
    - { get: /many/ok, expect: { status: 200 } }

- name: a cancelled stream frees its slot
  steps:
    - connect: { to: [a] }
    - serve: {}
    - open: /slots/stream
    - wait: 0.2
    - used: { slots: 1 }
    - hang_up:
    - used: { slots: 0 }

- name: the middleware settles with the handler's usage, and with its response's Retry-After
  steps:
    - connect: { to: [a] }
    - serve: {}
    - get: /postgres/usage
    - used: { postgres: 7 }
    - { get: /provider/503, expect: { status: 503 } }
    - used: { provider: 0 }
    - { get: /provider/ok, expect: { status: 429, retry-after: { from: 380, to: 500 } } }

- name: reserving middleware repeats a check whose reply is lost
  steps:
    - connect: { to: [relay] }
    - serve: { reserve: true }
    - lose: 1
    - { get: /postgres/usage, expect: { status: 200 } }
    - used: { postgres: 7 }

- name: an inner middleware's refusal gives the outer estimate back, and pauses nothing
  steps:
    - connect: { to: [a] }
    - serve: { inner: [slots, once] }
    - { get: /postgres/ok, expect: { status: 200 } }
    - { get: /postgres/ok, expect: { status: 429 } }
    - { get: /provider/ok, expect: { status: 429, retry-after: { from: 80000 } } }
    - used: { postgres: 100, provider: 0, slots: 0 }
    - { check: { call: provider }, expect: { allowed: true } }
    - serve: { inner: [errs] }
    - { get: /postgres/ok, expect: { status: 503 } }
    - used: { postgres: 100 }

- name: an inner middleware's refusal leaves open a reservation that has the caller's own id
  steps:
    - connect: { to: [a] }
    - check: { call: once }
    - serve: { inner: [once], request_id: order-3 }
    - { get: /postgres/ok, expect: { status: 429 } }
    - flush:
    - { reserve: { call: postgres, amounts: { output: 100 }, request_id: order-3 }, expect: { used: [100] } }
    - { settle: {}, expect: { state: settled } }
