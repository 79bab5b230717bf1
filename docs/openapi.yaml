openapi: 3.1.0
info:
  title: Penstock
  version: 0.2.0
  description: >-
    The HTTP routes. Bodies that mirror a gRPC message are proto3 JSON: a 64-bit number is given as text and
    taken either way, and a duration is seconds with an "s", as in "1.5s". The protos describe every field.
servers:
  - { url: "http://127.0.0.1:8080", description: "--http-addr" }
paths:
  /v1/check:
    post:
      summary: Decides a call, and charges for it
      security: &caller [{ caller: [] }, {}]
      parameters:
        - { name: Idempotency-Key, in: header, description: "The same as requestId", schema: &request_id { type: string, maxLength: 256 }, example: order-1042 }
      requestBody: &check
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/CheckRequest" }
            example: { domain: api, descriptors: [{ entries: &entries [{ key: api_key, value: k1 }] }] }
      responses:
        "200": { description: "Allowed, with the rate-limit headers", content: &checked { application/json: { schema: { $ref: "#/components/schemas/CheckResponse" } } } }
        "429": { description: "Denied, with Retry-After unless the cost can never fit", content: *checked }
        default: &problem { $ref: "#/components/responses/Problem" }
  /v1/settle:
    post:
      summary: Closes a reservation, and replaces its estimates
      security: *caller
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                reservation: { type: string }
                cost: &count { $ref: "#/components/schemas/Count" }
                amounts: &amounts { type: object, additionalProperties: *count }
                overloaded: &flag { type: boolean }
                status: { type: integer, minimum: 0, description: The service's response code. }
                pause: { type: string, description: "How long the call's pausable limits are to deny, as in 30s." }
            example: { reservation: ID, cost: 42, amounts: { output_tokens: 300 }, overloaded: false }
      responses:
        "200":
          description: Whether this call closed it
          content:
            application/json:
              schema:
                type: object
                required: [settled, state]
                properties: { settled: *flag, state: { enum: [settled, already_settled, unknown] }, warning: { type: string } }
        default: *problem
  /v1/renew:
    post:
      summary: Restarts a reservation's hold
      security: *caller
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: object, properties: { reservation: { type: string } } }
            example: { reservation: ID }
      responses:
        "200":
          description: Whether it is open
          content: { application/json: { schema: { type: object, required: [renewed], properties: { renewed: *flag } } } }
        default: *problem
  /json:
    post:
      summary: Envoy's ShouldRateLimit
      security: *caller
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: object, description: envoy.service.ratelimit.v3.RateLimitRequest }
            example: { domain: api, descriptors: [{ entries: *entries }] }
      responses:
        "200":
          description: Allowed
          content: &envoy
            application/json:
              schema: { type: object, description: RateLimitResponse, required: [overallCode], properties: { overallCode: { enum: [OK, OVER_LIMIT] } } }
        "429": { description: Denied, content: *envoy }
        default: *problem
  /v1/gate/{domain}:
    description: Answers a proxy's forward-auth request. It takes any method, and the policy's `requests` say which headers count.
    parameters:
      - { name: domain, in: path, required: true, schema: &text { type: string }, example: api }
      - { name: deny, in: query, description: The status of a denial, schema: { type: integer, minimum: 400, maximum: 599, default: 429 } }
      - { name: timeout, in: query, description: "How long the proxy waits for the answer", schema: *text, example: 2s }
      - { name: X-Forwarded-For, in: header, schema: *text }
      - { name: X-Forwarded-Method, in: header, schema: *text }
      - { name: X-Forwarded-Host, in: header, schema: *text }
      - { name: X-Forwarded-Uri, in: header, description: "Like the two before it, required if the policy's `requests` use it", schema: *text }
      - { name: X-Original-Method, in: header, schema: *text }
      - { name: X-Original-URL, in: header, description: "With the one before it, what ingress-nginx sends in place of those three", schema: *text }
    get: &gate
      summary: Decides a request
      security: *caller
      responses:
        "200": { description: "Allowed, with the rate-limit headers and no body" }
        "429": { description: "Denied, with Retry-After and the body and headers of the policy's `denial`" }
        default: *problem
    post: *gate
    put: *gate
    patch: *gate
    delete: *gate
  /metrics:
    get: { summary: "Prometheus's text format", responses: { "200": { description: The page, content: &plain { text/plain: {} } }, default: *problem } }
  /healthcheck:
    get: { summary: Liveness, responses: { "200": { description: It answers, content: *plain } } }
  /readyz:
    get:
      summary: Readiness
      responses:
        "200": { description: Ready, content: *plain }
        "503": { description: "It is draining, has no policy, or a store refuses it", content: *plain }

  /v1/explain:
    servers: &admin [{ url: "http://127.0.0.1:6070", description: "--admin-addr" }]
    post:
      summary: What a call would meet. It charges nothing
      security: &token [{ token: [] }, {}]
      requestBody: &budgets
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/Budgets" }
            example: { domain: api, descriptors: [{ entries: *entries }], name: daily }
      responses:
        "200": { description: The verdict and each budget, content: { application/json: { schema: { $ref: "#/components/schemas/Explanation" } } } }
        default: *problem
  /v1/customer:
    servers: *admin
    post:
      summary: One customer's budgets, with their overrides, grants, credit and latest charges. It charges nothing
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: object, required: [domain, entries], properties: { domain: *text, entries: { $ref: "#/components/schemas/Entries" } } }
            example: { domain: api, entries: *entries }
      responses:
        "200":
          description: What the status page shows of the customer. Its fields may change with the page
          content: { application/json: { schema: { type: object, required: [customer, budgets, incomplete, overrides, grants] } } }
        default: *problem
  /v1/reset:
    servers: *admin
    post:
      summary: Fills a call's budgets again
      security: *token
      requestBody: *budgets
      responses:
        "200":
          description: The limits whose budgets are full
          content: { application/json: { schema: { type: object, required: [reset], properties: { reset: { type: array, items: *text } } } } }
        default: *problem
  /v1/rules:
    servers: *admin
    get:
      summary: This replica's health, and each rule with its counts since it started
      security: *token
      parameters: [{ name: most, in: query, description: Only so many of the busiest, schema: { type: integer } }]
      responses:
        "200":
          description: The rules
          content: { application/json: { schema: { type: object, required: [policy, rules, store, stores, version] } } }
        default: *problem
  /v1/top:
    servers: *admin
    get:
      summary: This replica's top callers
      security: *token
      responses:
        "200": { description: The lists, content: { application/json: { schema: { $ref: "#/components/schemas/Top" } } } }
        default: *problem
  /v1/fleet:
    servers: *admin
    get:
      summary: The summary of each replica that shares a store with this one, its own first
      security: *token
      responses:
        "200":
          description: The summaries
          content:
            application/json:
              schema:
                type: object
                required: [summaries, sharing, error]
                properties:
                  summaries:
                    type: array
                    items: { type: object, required: [replica, rules, callers, adaptive], properties: { callers: { $ref: "#/components/schemas/Top" } } }
        default: *problem
  /v1/status:
    servers: *admin
    get:
      summary: What the status page shows, with up to 100 rows in each list
      security: *token
      parameters: [{ name: search, in: query, description: Words that a row must all have, schema: *text, example: login }]
      responses:
        "200":
          description: The figures
          content: { application/json: { schema: { type: object, required: [policy, stores, fleet, rules, callers, overrides, grants, adaptive] } } }
        default: *problem
  /v1/usage:
    servers: *admin
    get:
      summary: A page of the fixed windows in PostgreSQL
      security: *token
      parameters:
        - { name: domain, in: query, required: true, schema: *text, example: billing }
        - { name: name, in: query, description: Only this limit, schema: *text }
        - { name: at, in: query, description: A date or an RFC 3339 time in the window, schema: *text }
        - { name: from, in: query, description: The windows that ended after this date or time, schema: *text }
        - { name: to, in: query, description: The windows that had ended by this date or time, schema: *text }
        - { name: above, in: query, description: "The share of the limit that is settled, as in 80%", schema: *text }
        - { name: by, in: query, description: "Splits each window by this key. A row then has a `value` in place of `limit`", schema: *text }
        - &most { name: most, in: query, schema: { type: integer, minimum: 1, maximum: 5000, default: 1000 } }
        - &cursor { name: cursor, in: query, description: The last page's `next`, schema: *text }
      responses:
        "200":
          description: The page
          content:
            application/json:
              schema:
                type: object
                required: [rows, next]
                properties:
                  rows:
                    type: array
                    items:
                      type: object
                      required: [name, owner, start, end, used, reserved]
                      properties:
                        creditUsed: { type: integer, description: "The part of `used` that credit has paid for" }
                        credit: { type: integer, description: The credit that the budget has left now }
                  next: &text_or_null { type: [string, "null"] }
                  warning: { type: string, description: Says that `to` is in the future }
        default: *problem
  /v1/charges:
    servers: *admin
    get:
      summary: A page of the charges and adjustments in PostgreSQL, oldest first
      security: *token
      parameters:
        - { name: domain, in: query, required: true, schema: *text, example: billing }
        - { name: name, in: query, description: Only this limit, schema: *text }
        - { name: owner, in: query, description: As a usage row has it, schema: *text }
        - { name: state, in: query, schema: &charge_state { enum: [reserved, expired, settled, void] } }
        - { name: from, in: query, description: Those made at or after this date or time, schema: *text }
        - { name: to, in: query, description: Those made before this date or time, schema: *text }
        - *most
        - *cursor
      responses:
        "200":
          description: The page
          content:
            application/json:
              schema:
                type: object
                required: [rows, next]
                properties:
                  rows:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      required: [at, name, owner, entries, requestId, amounts, cost, state, windowEnd, reason]
                      properties:
                        at: *text
                        name: *text
                        owner: *text
                        entries: { type: array, items: { type: object, required: [key, value] } }
                        requestId: *text_or_null
                        amounts: { type: object, additionalProperties: { type: integer } }
                        cost: { type: integer }
                        state: *charge_state
                        windowEnd: *text
                        reason: *text_or_null
                  next: *text_or_null
        default: *problem
  /v1/credits:
    servers: *admin
    get:
      summary: A page of the grants of credit, oldest first
      security: *token
      parameters:
        - { name: domain, in: query, required: true, schema: *text, example: billing }
        - { name: name, in: query, description: Only this limit, schema: *text }
        - { name: owner, in: query, description: As a usage row has it, schema: *text }
        - *most
        - *cursor
      responses:
        "200":
          description: The page
          content:
            application/json:
              schema:
                type: object
                required: [rows, next]
                properties:
                  rows:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      required: [at, name, owner, id, amount, spent, expired, left, expires, takenBack]
                      properties:
                        at: *text
                        name: *text
                        owner: *text
                        id: *text
                        amount: { type: integer, description: "The sum of `spent`, `expired` and `left`" }
                        spent: { type: integer }
                        expired: { type: integer, description: Includes what was taken back }
                        left: { type: integer }
                        expires: *text_or_null
                        takenBack: *flag
                  next: *text_or_null
        default: *problem
  /v1/grants:
    servers: *admin
    post: &grant
      summary: Adds to one fixed window's allowance until it ends, or gives its budget credit
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [domain]
              properties:
                domain: *text
                entries: &entry_list { $ref: "#/components/schemas/Entries" }
                name: *text
                amount: *count
                id: *text
                reason: *text
                expires: { type: string, description: "Makes it credit: never, a date or an RFC 3339 time" }
            example: { domain: api, entries: *entries, name: daily, amount: 1000, id: order-1 }
      responses:
        "200":
          description: The grant
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties: { id: *text, changed: *flag, amount: *count, expires: *text, limit: *count, credit: *count }
        default: *problem
    delete: { <<: *grant, summary: Takes the grant with this id back }
  /v1/adjustments:
    servers: *admin
    post:
      summary: Corrects what one fixed window in PostgreSQL has used, once for each id
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [domain, amount, id, reason]
              properties:
                domain: *text
                entries: *entry_list
                name: *text
                amount: { type: [integer, string], description: Below zero to take some off }
                id: *text
                at: { type: string, description: A date or an RFC 3339 time in the window }
                reason: *text
            example: { domain: billing, entries: [{ key: k, value: "1" }], amount: -1, id: ticket-1, reason: A failed call }
      responses:
        "200":
          description: The window as it is now
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                properties: { id: *text, changed: *flag, windowEnd: *text, used: *count }
        default: *problem
  /v1/overrides:
    servers: *admin
    post:
      summary: Gives a descriptor, or a budget's owner, another limit or burst
      security: *token
      requestBody: &override_body
        required: true
        content:
          application/json:
            schema: &override { $ref: "#/components/schemas/Override" }
            example: &an_override { domain: api, entries: *entries, name: daily, limit: 500000, ttl: 30d }
      responses:
        "200": { description: The override, content: { application/json: { schema: *override } } }
        default: *problem
    get:
      summary: Lists every override
      security: *token
      responses:
        "200":
          description: The list
          content: { application/json: { schema: { type: object, required: [overrides], properties: { overrides: { type: array, items: *override } } } } }
        default: *problem
    delete:
      summary: Removes one, named as it was set or by its id
      security: *token
      requestBody: *override_body
      responses:
        "200":
          description: Whether it was there
          content: { application/json: { schema: { type: object, required: [removed], properties: { removed: *flag } } } }
        default: *problem
  /v1/overrides/import:
    servers: *admin
    post:
      summary: Sets up to 1,000 overrides, or none
      security: *token
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: object, properties: { overrides: { type: array, items: *override }, dryRun: *flag, reason: *text } }
            example: { overrides: [*an_override], dryRun: true }
      responses:
        "200":
          description: How many were set, and how many had ended
          content: { application/json: { schema: { type: object, required: [imported, expired] } } }
        default: *problem

components:
  securitySchemes:
    caller: { type: http, scheme: bearer, description: "A token of --callers-file. A caller that lacks the right gets 403." }
    token: { type: http, scheme: bearer, description: From --admin-token-file or --admin-users-file. On loopback none is needed unless those are set. }
  responses:
    Problem:
      description: The request is refused, or the store is away. `detail` says why.
      content:
        application/problem+json:
          schema: { type: object, required: [title, status, detail], properties: { title: *text, status: { type: integer }, detail: *text } }
  schemas:
    Count: { type: [integer, string], minimum: 0, pattern: "^[0-9]+$" }
    Duration: { type: string, pattern: "^[0-9]+(\\.[0-9]+)?s$" }
    Entries: { type: array, maxItems: 64, items: { type: object, properties: { key: *text, value: *text } } }
    CheckRequest:
      type: object
      required: [domain, descriptors]
      additionalProperties: false
      properties:
        domain: *text
        descriptors:
          type: array
          minItems: 1
          maxItems: 1024
          items: { type: object, properties: { entries: *entry_list, cost: *count, refund: *flag } }
        amounts: *amounts
        noWait: *flag
        forHttp: *flag
        requestId: *request_id
    CheckResponse:
      type: object
      required: [allowed, limits]
      additionalProperties: false
      properties:
        allowed: *flag
        retryAfter: &duration { $ref: "#/components/schemas/Duration" }
        delay: *duration
        reservation: *text
        hold: *duration
        degraded: *flag
        limits: &statuses { type: array, items: { $ref: "#/components/schemas/LimitStatus" } }
        shadows: *statuses
        unmatched: { type: array, items: { type: integer } }
        headers: { type: object, additionalProperties: *text }
        denialBody: *text
        denialContentType: *text
    LimitStatus:
      type: object
      additionalProperties: false
      properties:
        descriptor: { type: integer }
        name: *text
        algorithm: *text
        allowed: *flag
        limit: *count
        used: *count
        remaining: *count
        credit: *count
        resetAfter: *duration
        retryAfter: *duration
        blocked: *flag
        shortage: { enum: ["", share, pool, paused, no_price] }
    Override:
      type: object
      additionalProperties: false
      properties:
        domain: *text
        entries: *entry_list
        name: *text
        owner: { type: boolean, description: "The entries are just those of the limit's `by`. A request needs it only if they are a whole descriptor too" }
        limit: *count
        burst: *count
        ttl: *text
        id: *text
        expires: *text
        reason: *text
        covers: { type: string, description: "Which calls it covers, in the answer to a POST" }
    Budgets:
      description: The body of a check, and perhaps a limit's name
      type: object
      required: [domain, descriptors]
      properties:
        domain: *text
        descriptors: { type: array, minItems: 1, maxItems: 1024, items: { type: object, properties: { entries: *entry_list, cost: *count, refund: *flag } } }
        amounts: *amounts
        name: { type: string, description: "Only this limit. A descriptor may then be an owner, with just the entries of the limit's `by`" }
    Explanation:
      type: object
      required: [allowed, retryAfter, deniedBy, waived, descriptors]
      properties:
        allowed: { type: [boolean, "null"], description: "Null if a budget that could deny the call cannot be read, or if an owner's limit depends on the rest of the descriptor" }
        retryAfter: { type: [string, "null"], description: "As in 1080.5s. Null also if the cost can never fit" }
        deniedBy: { type: [string, "null"], description: The limit that denies longest }
        waived: { type: boolean, description: Only --shadow lets the call pass }
        wasDenied: { type: boolean, description: "The call would pass now, but one of its descriptors was denied in the last five minutes" }
        descriptors:
          type: array
          items:
            type: object
            required: [descriptor, levels, rule, reason, limits]
            properties:
              limits:
                type: array
                items:
                  type: object
                  required: [name, algorithm, words, overridden, state, storeError]
                  properties:
                    overriddenForOwner: { type: boolean, description: The override covers every call on the budget }
                    noPrice: { type: boolean, description: The limit's price table has no row for the call }
                    state:
                      type: [object, "null"]
                      properties:
                        credit: { type: integer, description: The credit that the budget has left }
                        proratedFrom: { type: integer, description: "In the short window after a new billing date, the limit of a whole one" }
    Top:
      type: object
      required: [replicas, windowSeconds, denied, busiest, unmatched]
      properties:
        replicas: { type: integer }
        windowSeconds: { type: integer }
        denied: &callers { type: array, items: { type: object, required: [domain, descriptor, calls, denied] } }
        waived: *callers
        blocked: *callers
        tenants: *callers
        busiest: *callers
        unmatched: *callers
        limits: { type: array, items: { type: object, required: [domain, name, denied, degradedDenied, waived] } }
        nearQuota: { type: array, items: { type: object, required: [domain, name, descriptor, used, limit] } }
