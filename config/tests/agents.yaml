tests:
  - name: a settle replaces the estimate and frees the stream
    steps:
      - { call: agents agent_session=s, cost: 1500000, id: first }
      - { call: agents agent_session=s, cost: 1500000, denied_by: tokens }
      - { settle: first, cost: 1000 }
      - { call: agents agent_session=s, cost: 400000, times: 4 }
      - { call: agents agent_session=s, denied_by: streams }

  - name: batch calls wait their turn
    steps:
      - { call: "agents agent_session=s,lane=batch", times: 3, delay: 400ms }

  - name: an unknown lane is limited like no lane
    steps:
      - { call: "agents agent_session=s,lane=bacth", times: 5, allowed: 4, denied_by: streams }

  - name: new sessions do not outlast their address's tokens
    steps:
      - { call: agents remote_address=198.51.100.7, cost: 2000000, times: 11, allowed: 10, denied_by: address-tokens }
