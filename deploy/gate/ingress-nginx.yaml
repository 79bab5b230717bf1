# An Ingress of ingress-nginx, limited by config/starter.yaml: see docs/gate.md.
# It asks the Service `penstock`, in the namespace `penstock`.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: service
  annotations:
    # nginx turns a 429 into a 500, so the gate denies with 403. It waits for the answer for 60 s.
    nginx.ingress.kubernetes.io/auth-url: http://penstock.penstock.svc.cluster.local:8080/v1/gate/api?deny=403&timeout=60s
    nginx.ingress.kubernetes.io/auth-proxy-set-headers: penstock-gate
spec:
  ingressClassName: nginx
  rules:
    - host: api.example.com
      http:
        paths:
          - { path: /, pathType: Prefix, backend: { service: { name: service, port: { number: 80 } } } }
---
# These replace whatever a client, or a proxy further out, has sent under these names.
apiVersion: v1
kind: ConfigMap
metadata:
  name: penstock-gate
data:
  X-Forwarded-Host: $host
  X-Forwarded-Method: $request_method
  X-Forwarded-Uri: $request_uri
