apiVersion: 1
providers:
  - name: Penstock
    type: file
    options: { path: /dashboards }
