# Traefik in front of one service, limited by config/starter.yaml: see docs/gate.md.
#   traefik --entryPoints.web.address=127.0.0.1:10003 --providers.file.filename=deploy/gate/traefik.yaml
# It asks Penstock on 8080 and forwards to a service on 9000.
http:
  routers:
    service:
      rule: PathPrefix(`/`)
      # Behind a load balancer, use [behind-balancer] instead, or all clients share one budget.
      middlewares: [penstock]
      service: service
  middlewares:
    penstock:
      forwardAuth:
        # Traefik waits for 30 s, which cannot be changed.
        address: http://127.0.0.1:8080/v1/gate/api?timeout=30s
        # So that X-Forwarded-For is the client's real address, whatever it has sent.
        trustForwardHeader: false

    # This needs --entryPoints.web.forwardedHeaders.trustedIPs=BALANCER, and the `hops` of the policy's key.
    behind-balancer:
      chain:
        middlewares: [own-request, penstock-trusting]
    # A balancer passes these on from its clients, who could then choose the request that is limited.
    own-request:
      headers:
        customRequestHeaders: { X-Forwarded-Uri: "", X-Forwarded-Method: "", X-Forwarded-Host: "" }
    penstock-trusting:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/gate/api?timeout=30s
        trustForwardHeader: true
  services:
    service:
      loadBalancer:
        servers: [{ url: "http://127.0.0.1:9000" }]
