apiVersion: v2
name: penstock
description: A global rate-limit service for Envoy and gRPC callers, with exact budgets in Redis
type: application
version: 0.3.0
appVersion: 0.3.0
