{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "penstock.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "penstock.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would let everyone in, so such a port gets no rule. */}}
    {{- range $listener, $port := .Values.ports }}
    {{- with get $.Values.networkPolicy $listener }}
    - from: {{ toJson . }}
      ports: [{ protocol: TCP, port: {{ $port }} }]
    {{- end }}
    {{- end }}
{{- end }}
