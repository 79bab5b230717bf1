# For meshes, which balance over a service's endpoints themselves, and for HTTP callers.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "penstock.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "penstock.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secret }}tls{{ else }}grpc{{ end }}
    {{- if .Values.http.expose }}
    - { name: http, port: {{ .Values.ports.http }}, targetPort: http, appProtocol: {{ ternary "tls" "http" .Values.http.tls }} }
    {{- end }}
    {{- if or .Values.admin.tokenSecret .Values.admin.usersSecret }}
    - { name: http-admin, port: {{ .Values.ports.admin }}, targetPort: admin, appProtocol: {{ ternary "tls" "http" .Values.admin.tls }} }
    {{- end }}
---
# Resolves to every replica. Through one address, a gRPC connection would use only one.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "penstock.name" . }}-headless
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "penstock.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secret }}tls{{ else }}grpc{{ end }}
    - { name: http-metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics, appProtocol: {{ ternary "tls" "http" .Values.metrics.tls }} }
