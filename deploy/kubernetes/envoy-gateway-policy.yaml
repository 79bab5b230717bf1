# Each API key may make 600 requests a minute to the HTTPRoute `api`, over all of the gateway's pods.
# A client can leave its key out or make one up, so each address has a limit too. Behind a load balancer,
# set `clientIPDetection` in a ClientTrafficPolicy, or all clients share one address.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: per-api-key
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: HTTPRoute, name: api }
  rateLimit:
    type: Global # needed before Envoy Gateway 1.6
    global:
      rules:
        - clientSelectors:
            - headers: [{ name: x-api-key, type: Distinct }]
          limit: { requests: 600, unit: Minute }
        - clientSelectors:
            - sourceCIDR: { type: Distinct, value: 0.0.0.0/0 }
          limit: { requests: 6000, unit: Minute }
        - clientSelectors:
            - sourceCIDR: { type: Distinct, value: "::/0" }
          limit: { requests: 6000, unit: Minute }
