{{- if and (not .Values.policyConfigMap) (or .Values.policy (not .Values.teams)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "penstock.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
data:
  policy.yaml: {{ required "set policy or policyConfigMap" .Values.policy | toJson }}
{{- end }}
