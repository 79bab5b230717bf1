# agentgateway in front of OpenAI, limited by agentgateway-policy.yaml: see docs/ai-gateways.md.
#   OPENAI_API_KEY=... agentgateway -f deploy/ai-gateways/agentgateway.yaml
binds:
  - port: 3000
    listeners:
      - protocol: HTTP
        routes:
          - backends:
              - ai:
                  name: openai
                  provider: { openAI: {} }
            policies:
              backendAuth: { key: $OPENAI_API_KEY }
              # agentgateway drops a descriptor whose value is missing, so every caller must have a team.
              apiKey:
                mode: strict
                keys:
                  - { key: change-me, metadata: { team: search } }
              remoteRateLimit:
                domain: agentgateway
                host: 127.0.0.1:8081
                failureMode: failClosed
                descriptors:
                  # Sent once, before the call, with a cost of 1.
                  - type: requests
                    entries: [{ key: requests, value: apiKey.team }]
                  # The rest are sent twice: before the call with a cost of 0, and after it with their `cost`.
                  - type: tokens
                    entries: [{ key: tokens, value: apiKey.team }]
                    cost: llm.totalTokens
                  # A price list takes its amounts from the next two, but only if this cost is not 0.
                  - type: tokens
                    entries: [{ key: spend, value: apiKey.team }]
                    cost: "1"
                  - type: tokens
                    entries: [{ key: penstock.amount, value: '"input_tokens"' }]
                    cost: llm.inputTokens
                  - type: tokens
                    entries: [{ key: penstock.amount, value: '"output_tokens"' }]
                    cost: llm.outputTokens
