# Traefik in front of one service, limited by config/starter.yaml: see docs/gate.md.
#   traefik --entryPoints.web.address=127.0.0.1:10003 --providers.file.filename=deploy/gate/traefik.yaml
# It asks Penstock on 8080 and forwards to a service on 9000.
http:
  routers:
    service:
      rule: PathPrefix(`/`)
      middlewares: [penstock]
      service: service
  middlewares:
    penstock:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/gate/api
        # So that X-Forwarded-For is the client's real address, whatever it has sent.
        # Behind a load balancer all clients then share one budget: see docs/gate.md.
        trustForwardHeader: false
  services:
    service:
      loadBalancer:
        servers: [{ url: "http://127.0.0.1:9000" }]
