{{- if .Values.callers }}
{{- $items := list }}
{{- range .Values.callers }}
{{- $item := omit . "tokenSecret" "tokenKey" }}
{{- if .tokenSecret }}
{{- $file := printf "/etc/penstock/%s/%s" (include "penstock.tokenVolume" .tokenSecret) (.tokenKey | default "token") }}
{{- $_ := set $item "token_file" $file }}
{{- end }}
{{- $items = append $items $item }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "penstock.name" . }}-callers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
data:
  callers.yaml: {{ toYaml $items | toJson }}
{{- end }}
