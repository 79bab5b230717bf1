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

{{/* The volume of a caller's token. It is named for the secret, so that reordering `callers` moves no token. */}}
{{- define "penstock.tokenVolume" -}}
caller-{{ sha256sum . | trunc 12 }}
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
{{- $v := .Values }}
{{- if and (or $v.http.tls $v.admin.tls $v.metrics.tls) (not $v.tls.secret) }}
{{- fail "http.tls, admin.tls and metrics.tls need tls.secret" }}
{{- end }}
{{- if and $v.metrics.tls $v.tls.clientCaSecret }}
{{- fail "metrics.tls cannot go with tls.clientCaSecret: the kubelet's probes show no certificate" }}
{{- end }}
{{- if and $v.http.expose (not $v.http.enabled) }}
{{- fail "http.expose needs http.enabled" }}
{{- end }}
{{- $needsCertificate := true }}
{{- range $v.callers }}
{{- $needsCertificate = and $needsCertificate .san }}
{{- end }}
{{- if and $v.http.expose $v.tls.clientCaSecret $needsCertificate (not $v.http.tls) }}
{{- fail "with tls.clientCaSecret, http.expose needs http.tls or callers with tokens: plain HTTP would refuse every call" }}
{{- end }}
{{- range $v.callers }}
{{- if and .san (not $v.tls.clientCaSecret) }}
{{- fail "a caller with `san` needs tls.clientCaSecret" }}
{{- end }}
{{- end }}
{{- range $team, $configMap := $v.teams }}
{{- if or (not $configMap) (not (regexMatch "^[a-z0-9]([a-z0-9-]{0,56}[a-z0-9])?$" $team)) }}
{{- fail (printf "teams.%s must name a ConfigMap, and a team's name has up to 58 small letters, digits and dashes" $team) }}
{{- end }}
{{- end }}
{{- if $v.networkPolicy.enabled }}
{{- if not (or $v.networkPolicy.grpc (and $v.networkPolicy.http $v.http.expose)) }}
{{- fail "networkPolicy.grpc is empty: no caller could connect, and Envoy would stop limiting" }}
{{- end }}
{{- if and $v.serviceMonitor.enabled (not $v.networkPolicy.metrics) }}
{{- fail "serviceMonitor needs networkPolicy.metrics, or Prometheus could not connect" }}
{{- end }}
{{- end }}
{{- end }}
