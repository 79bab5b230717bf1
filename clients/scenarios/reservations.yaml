- name: a lost reply is charged once
  steps:
    - connect: { to: [relay] }
    - lose: 2
    - reserve: &billed { call: redis postgres slots, amounts: { output: 100 }, patience: 600 }
      expect: { allowed: true, attempts: { from: 3 }, used: [100, 100, 1] }
    - &seven { use: { amounts: { output: 7 } } }
    - lose: 1
    - { settle: {}, expect: { state: already_settled } }
    - end:
    - used: { redis: 7, postgres: 7, slots: 0 }
    - reserve: *billed
    - *seven
    - { settle: {}, expect: { state: settled } }
    - used: { redis: 14, postgres: 14, slots: 0 }
    - logged: { may not be charged: 0 }

- name: another replica settles for one that dies between check and settle
  steps:
    - connect: { to: [a, b], retries: 0 }
    - repeat: { times: 2, steps: [{ reserve: *billed, expect: { allowed: true } }] }
    - *seven
    - kill: b
    - end:
    - flush:
    - used: { redis: 14, postgres: 14, slots: 0 }

- name: a check that times out goes to another replica
  steps:
    - connect: { to: [a, b], timeout: 1 }
    - freeze: b
    - repeat: { times: 2, steps: [{ reserve: *billed, expect: { allowed: true, away: false } }] }
      expect: { attempts: { from: 3 } }
    - *seven
    - end:
    - flush:
    - used: { redis: 14, postgres: 14, slots: 0 }

- name: neither the breaker nor the retry budget stops a settle
  steps:
    - connect: { to: [relay], retries: 0 }
    - reserve: *billed
    - *seven
    - lose: 5
    - end:
    - flush:
    - used: { redis: 7, postgres: 7, slots: 0 }

- name: a settle outlasts a pause of Redis, with the default timeouts
  flags: [--store-timeout=250ms]
  steps:
    - connect: { to: [a], timeout: 0.5, settle_timeout: 30 }
    - { reserve: *billed, expect: { allowed: true } }
    - *seven
    - pause_redis: 1
    - settle:
    - used: { redis: 7, postgres: 7, slots: 0 }

- name: a block ends while its settle goes on
  steps:
    - connect: { to: [a], timeout: 1 }
    - reserve: *billed
    - *seven
    - freeze: a
    - end:
    - thaw: a
    - flush:
    - used: { redis: 7, postgres: 7, slots: 0 }

- name: a call that gets no reply pays what it used if it went ahead, and otherwise nothing
  steps:
    - connect: { to: [relay] }
    - lose: 4
    - { reserve: &hasty { call: redis postgres slots, amounts: { output: 100 } }, expect: { allowed: false, away: true } }
    - flush:
    - used: { redis: 0, postgres: 0, slots: 0 }
    - connect: { to: [relay], when_away: open }
    - lose: 4
    - { reserve: *hasty, expect: { allowed: true, away: true } }
    - *seven
    - end:
    - flush:
    - used: { redis: 7, postgres: 7, slots: 0 }

- name: a caller's own id makes any check a repeat
  steps:
    - connect: { to: [relay], retries: 0 }
    - repeat: { times: 2, steps: [{ check: { call: many, request_id: order-1 }, expect: { allowed: true, used: [1] } }] }
    - lose: 1
    - { reserve: &ordered { call: redis postgres slots, amounts: { output: 100 }, request_id: order-2 }, expect: { away: true } }
    - flush:
    - { reserve: *ordered, expect: { allowed: true, used: [100, 100, 1] } }
    - *seven
    - { settle: {}, expect: { state: settled } }
    - used: { redis: 7, postgres: 7, slots: 0 }

- name: unknown amounts can be corrected, and never keep a slot
  steps:
    - connect: { to: [a] }
    - reserve: *billed
    - use: { amounts: { prompt_tokens: 20 } }
    - { settle: {}, expect: { error: refused } }
    - *seven
    - end:
    - used: { redis: 7, postgres: 7, slots: 0 }
    - reserve: *billed
    - use: { amounts: { prompt_tokens: 20 } }
    - end:
    - flush:
    - used: { redis: 107, postgres: 107, slots: 0 }
    - logged: { was refused: 2 }

- name: a settle that is given up is an error, and is logged with its usage
  steps:
    - connect: { to: [a], settle_timeout: 0.3 }
    - reserve: *billed
    - use: { amounts: { output: 987654 } }
    - kill: a
    - { settle: {}, expect: { error: unsettled } }
    - logged: { given up: 1, "987654": 1 }

- name: usage for a call with no reservation is logged
  steps:
    - connect: { to: [a] }
    - reserve: { call: many }
    - use: { cost: 500 }
    - end:
    - flush:
    - logged: { "no reservation, so it is not charged": 1 }

- name: a reservation outlives its hold, even if its replica falls silent
  # A starved machine can miss the renewals.
  tries: 5
  steps:
    - connect: { to: [a, b] }
    - repeat: { times: 2, steps: [{ reserve: { call: streams } }] }
    - freeze: b
    - connect: { to: [a] }
    - reserve: { call: stream }
    - wait: 3
    - { check: { call: stream*0 streams*0 }, expect: { used: [1, 2] } }
    - { settle: {}, expect: { state: settled } }
    - logged: { gives no answer: 0 }

- name: a reservation that is not renewed is logged
  steps:
    - connect: { to: [a] }
    - repeat: { times: 2, steps: [{ reserve: { call: stream, request_id: order-4 } }] }
    - settle:
    - logged: { did not renew: 1 }

- name: a caller who is cancelled in a queue pays nothing
  steps:
    - connect: { to: [a] }
    - check: { call: slow }
    - start: { call: slow postgres slots, amounts: { output: 100 } }
    - used: { postgres: 100, slots: 1 }
    - cancel:
    - flush:
    - used: { postgres: 0, slots: 0 }

- name: a caller who is cancelled before its answer pays nothing
  steps:
    - connect: { to: [a] }
    - check: { call: many }
    - freeze: a
    - start: *billed
    - wait: 0.2
    - cancel:
    - thaw: a
    - flush:
    - used: { redis: 0, postgres: 0, slots: 0 }

- name: only overload lowers a crowded adaptive limit
  steps:
    - connect: { to: [a] }
    - repeat:
        times: 4
        steps: [&eight { repeat: { times: 8, steps: [{ reserve: { call: adaptive } }] } }, { use: { status: 429 } }, { end: {} }, { flush: {} }]
    - limit: { adaptive: 9 }
    - repeat: { times: 4, steps: [*eight, { use: { status: 503 } }, { end: {} }, { flush: {} }] }
    - limit: { adaptive: 8 }

- name: a call that has timed out counts as overload
  steps:
    - connect: { to: [a] }
    - repeat: { times: 4, steps: [*eight, { use: { overloaded: true } }, { end: {} }, { flush: {} }] }
    - limit: { adaptive: 8 }

- name: a provider's Retry-After pauses every replica
  steps:
    - connect: { to: [a, b] }
    - &call { reserve: { call: provider }, expect: { allowed: true } }
    - use: { status: 301, retry_after: "500" }
    - settle:
    - *call
    - use: { status: 429, retry_after: soon }
    - settle:
    - *call
    - use: { status: 429, retry_after: "Thu, 01 Jan 1970 00:00:00 GMT" }
    - settle:
    - *call
    - use: { status: 429, retry_after: "500" }
    - settle:
    - repeat: { times: 2, steps: [{ check: { call: provider }, expect: { allowed: false, retry_after: { from: 380, to: 500 } } }] }

- name: a Retry-After that is a far date pauses for ten minutes
  steps:
    - connect: { to: [a] }
    - *call
    - use: { status: 503, retry_after: "Fri, 01 Jan 2100 00:00:00 GMT" }
    - settle:
    - { check: { call: provider }, expect: { allowed: false, retry_after: { from: 480, to: 600 } } }
