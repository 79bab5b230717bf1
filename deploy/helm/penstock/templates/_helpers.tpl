{{/* Short enough to take "-headless" within 63 characters. */}}
{{- define "penstock.name" -}}
{{ ternary .Release.Name (printf "%s-penstock" .Release.Name) (contains "penstock" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "penstock.selector" -}}
app.kubernetes.io/name: penstock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "penstock.labels" -}}
{{ include "penstock.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "penstock.mostReplicas" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled }}
{{- end }}

{{/* Refuses values that would run, but not do what they seem to. */}}
{{- define "penstock.check" -}}
{{- $redis := .Values.redis }}
{{- if and (gt (include "penstock.mostReplicas" . | int) 1) (not $redis.url) (not .Values.stores.default) }}
{{- fail "more than one replica needs redis.url: without Redis each would admit the whole of every limit" }}
{{- end }}
{{- if and $redis.passwordSecret (not $redis.url) }}
{{- fail "redis.passwordSecret needs redis.url" }}
{{- end }}
{{- if and (or $redis.tls.caSecret $redis.tls.clientSecret $redis.tls.serverName) (not (hasPrefix "rediss" $redis.url)) }}
{{- fail "redis.tls needs a redis.url that starts with rediss" }}
{{- end }}
{{- range $name, $store := .Values.stores }}
{{- if eq (empty $store.url) (empty $store.urlSecret) }}
{{- fail (printf "stores.%s needs one of url and urlSecret" $name) }}
{{- end }}
{{- end }}
{{- if and .Values.tls.clientCaSecret (not .Values.tls.secret) }}
{{- fail "tls.clientCaSecret needs tls.secret" }}
{{- end }}
{{- if and .Values.tls.clientSans (not .Values.tls.clientCaSecret) }}
{{- fail "tls.clientSans needs tls.clientCaSecret" }}
{{- end }}
{{- end }}
