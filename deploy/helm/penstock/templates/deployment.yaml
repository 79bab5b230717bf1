{{- include "penstock.check" . }}
{{- $v := .Values }}
{{- $secrets := dict
  "admin" $v.admin.tokenSecret
  "admin-users" $v.admin.usersSecret
  "client-ca" $v.tls.clientCaSecret
  "redis-ca" $v.redis.tls.caSecret
  "redis-client" $v.redis.tls.clientSecret
  "redis-password" $v.redis.passwordSecret
  "tls" $v.tls.secret
  "webhook" $v.webhook.secret
  "webhook-ca" $v.webhook.caSecret }}
{{- range $v.callers }}
{{- with .tokenSecret }}
{{- $_ := set $secrets (include "penstock.tokenVolume" .) . }}
{{- end }}
{{- end }}
{{- /* With teams, each ConfigMap is a subdirectory, away from the image's own policy. */}}
{{- $root := ternary "/etc/penstock/policy" "/etc/penstock/teams" (empty $v.teams) }}
{{- $configMaps := list }}
{{- if or $v.policy $v.policyConfigMap }}
{{- $path := ternary $root (printf "%s/policy" $root) (empty $v.teams) }}
{{- $configMaps = append $configMaps (dict "volume" "policy" "name" ($v.policyConfigMap | default (include "penstock.name" .)) "path" $path) }}
{{- end }}
{{- range $team, $name := $v.teams }}
{{- $configMaps = append $configMaps (dict "volume" (printf "team-%s" $team) "name" $name "path" (printf "%s/team-%s" $root $team)) }}
{{- end }}
{{- if $v.callers }}
{{- $configMaps = append $configMaps (dict "volume" "callers" "name" (printf "%s-callers" (include "penstock.name" .)) "path" "/etc/penstock/callers") }}
{{- end }}
{{- $probeScheme := ternary "HTTPS" "HTTP" $v.metrics.tls }}
{{- $opensAdmin := or $v.admin.tokenSecret $v.admin.usersSecret }}
{{- /* The stores' URLs go in a variable, since a password among the arguments would show in `ps`. */}}
{{- $env := list }}
{{- $urls := list }}
{{- $storeArgs := list }}
{{- range $name, $store := $v.stores }}
{{- $id := printf "store-%d" (len $urls) }}
{{- $url := $store.url }}
{{- if $store.urlSecret }}
{{- $variable := printf "STORE_URL_%d" (len $urls) }}
{{- $source := dict "name" $store.urlSecret "key" ($store.urlKey | default "url") }}
{{- $env = append $env (dict "name" $variable "valueFrom" (dict "secretKeyRef" $source)) }}
{{- $url = printf "$(%s)" $variable }}
{{- end }}
{{- $urls = append $urls (printf "%s=%s" $name $url) }}
{{- with $store.passwordSecret }}
{{- $_ := set $secrets (printf "%s-password" $id) . }}
{{- $storeArgs = append $storeArgs (printf "--store-password-file=%s=/etc/penstock/%s-password/%s" $name $id ($store.passwordKey | default "password")) }}
{{- end }}
{{- with $store.caSecret }}
{{- $_ := set $secrets (printf "%s-ca" $id) . }}
{{- $storeArgs = append $storeArgs (printf "--store-ca-file=%s=/etc/penstock/%s-ca/ca.crt" $name $id) }}
{{- end }}
{{- with $store.clientSecret }}
{{- $_ := set $secrets (printf "%s-client" $id) . }}
{{- $storeArgs = append $storeArgs (printf "--store-cert-file=%s=/etc/penstock/%s-client/tls.crt" $name $id) }}
{{- $storeArgs = append $storeArgs (printf "--store-key-file=%s=/etc/penstock/%s-client/tls.key" $name $id) }}
{{- end }}
{{- with $store.serverName }}
{{- $storeArgs = append $storeArgs (printf "--store-server-name=%s=%s" $name .) }}
{{- end }}
{{- end }}
{{- if $urls }}
{{- $env = append $env (dict "name" "PENSTOCK_STORE" "value" (join " " $urls)) }}
{{- end }}
{{- with $v.webhook.secret }}
{{- $env = append $env (dict "name" "PENSTOCK_WEBHOOK_URL" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "url"))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "penstock.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ $v.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels:
      {{- include "penstock.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "penstock.labels" . | nindent 8 }}
        {{- with $v.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ toJson $v.podAnnotations }}
    spec:
      # Service links would set PENSTOCK_* variables, which are read as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $v.drain.delaySeconds $v.drain.timeoutSeconds 5 }}
      securityContext: {{ toJson $v.podSecurityContext }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      {{- with $v.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      affinity: {{ toJson $v.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "penstock.selector" . | nindent 14 }}
      containers:
        - name: penstock
          image: "{{ $v.image.repository }}:{{ $v.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command: [penstock, serve]
          args:
            - --config={{ $root }}
            {{- if $v.teams }}
            - --recursive
            {{- end }}
            {{- if $v.callers }}
            - --callers-file=/etc/penstock/callers/callers.yaml
            {{- end }}
            - --grpc-addr={{ $v.bindAddress }}:{{ $v.ports.grpc }}
            - --metrics-addr={{ $v.bindAddress }}:{{ $v.ports.metrics }}
            - --http-addr={{ if $v.http.enabled }}{{ ternary $v.bindAddress "127.0.0.1" $v.http.expose }}:{{ $v.ports.http }}{{ end }}
            - --admin-addr={{ ternary "127.0.0.1" $v.bindAddress (empty $opensAdmin) }}:{{ $v.ports.admin }}
            {{- if $v.admin.tokenSecret }}
            - --admin-token-file=/etc/penstock/admin/{{ $v.admin.tokenKey }}
            {{- end }}
            {{- if $v.admin.usersSecret }}
            - --admin-users-file=/etc/penstock/admin-users/{{ $v.admin.usersKey }}
            {{- end }}
            - --drain-delay={{ int $v.drain.delaySeconds }}s
            - --drain-timeout={{ int $v.drain.timeoutSeconds }}s
            - --log-format={{ $v.logFormat }}
            {{- with $v.threads }}
            - --threads={{ . }}
            {{- end }}
            {{- with $v.redis.url }}
            - {{ printf "--redis=%s" . | quote }}
            {{- end }}
            {{- if $v.redis.passwordSecret }}
            - --redis-password-file=/etc/penstock/redis-password/{{ $v.redis.passwordKey }}
            {{- end }}
            {{- if $v.redis.tls.caSecret }}
            - --redis-ca-file=/etc/penstock/redis-ca/ca.crt
            {{- end }}
            {{- if $v.redis.tls.clientSecret }}
            - --redis-cert-file=/etc/penstock/redis-client/tls.crt
            - --redis-key-file=/etc/penstock/redis-client/tls.key
            {{- end }}
            {{- with $v.redis.tls.serverName }}
            - --redis-server-name={{ . }}
            {{- end }}
            {{- if $v.tls.secret }}
            - --tls-cert-file=/etc/penstock/tls/tls.crt
            - --tls-key-file=/etc/penstock/tls/tls.key
            {{- end }}
            {{- if $v.tls.clientCaSecret }}
            - --tls-client-ca-file=/etc/penstock/client-ca/ca.crt
            {{- end }}
            {{- with $v.tls.clientSans }}
            - {{ join "," . | printf "--tls-client-san=%s" | quote }}
            {{- end }}
            {{- if $v.webhook.secret }}
            - --webhook-secret-file=/etc/penstock/webhook/secret
            {{- end }}
            {{- if $v.webhook.caSecret }}
            - --webhook-ca-file=/etc/penstock/webhook-ca/ca.crt
            {{- end }}
            {{- range list "http" "admin" "metrics" }}
            {{- if (get $v .).tls }}
            - --{{ . }}-tls
            {{- end }}
            {{- end }}
            {{- range concat $storeArgs $v.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson (concat $env $v.extraEnv | default list) }}
          ports:
            - { name: grpc, containerPort: {{ $v.ports.grpc }} }
            - { name: metrics, containerPort: {{ $v.ports.metrics }} }
            {{- if $v.http.expose }}
            - { name: http, containerPort: {{ $v.ports.http }} }
            {{- end }}
            {{- if $opensAdmin }}
            - { name: admin, containerPort: {{ $v.ports.admin }} }
            {{- end }}
          startupProbe:
            httpGet: { path: /healthcheck, port: metrics, scheme: {{ $probeScheme }} }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthcheck, port: metrics, scheme: {{ $probeScheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics, scheme: {{ $probeScheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson $v.resources }}
          securityContext: {{ toJson $v.securityContext }}
          # Whole directories, since a file mounted alone never sees an update.
          volumeMounts:
            {{- range $configMaps }}
            - { name: {{ .volume }}, mountPath: {{ .path }}, readOnly: true }
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /etc/penstock/{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      volumes:
        {{- range $configMaps }}
        - name: {{ .volume }}
          configMap: { name: {{ quote .name }} }
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: { secretName: {{ quote $secret }} }
        {{- end }}
        {{- end }}
