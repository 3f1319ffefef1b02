{{/* Each of these takes (list $ ROLE), where the role is "coordinator" or "worker". */}}

{{- define "fedq.name" -}}
{{ (first .).Release.Name | trunc 50 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "fedq.selector" -}}
app.kubernetes.io/name: fedq
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fedq.metadata" -}}
name: {{ include "fedq.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "fedq.selector" . | nindent 2 }}
{{- end }}

{{- define "fedq.podMetadata" -}}
labels:
  {{- include "fedq.selector" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9470"
{{- end }}

{{- define "fedq.pod" -}}
{{- $values := (first .).Values }}
{{- $role := get $values (last .) -}}
# Or a Service named fedq-anything would set FEDQ_* variables.
enableServiceLinks: false
automountServiceAccountToken: false
{{- $restricted := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* `helm upgrade --reuse-values` brings an older chart's defaults, whose pods had these ids. */}}
{{- $ids := hasKey $values "defaultsVersion" | ternary (dict) (dict "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001) }}
securityContext: {{ toJson (mergeOverwrite $restricted $ids ($role.podSecurityContext | default dict)) }}
{{- range $key, $value := merge (pick $role "serviceAccountName" "runtimeClassName" "nodeSelector" "tolerations" "affinity") (pick $values "imagePullSecrets") }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "fedq.container" -}}
{{- $values := (first .).Values -}}
image: {{ (get $values (last .)).image | default $values.image | required "set `image` to where you pushed fedq's image" | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
ports:
  - {name: metrics, containerPort: 9470}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  failureThreshold: 150
# Not /readyz: a restart does not bring back a broker that is down.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  timeoutSeconds: 10
{{- end }}

{{/* The lists below are those to which each role adds its own items. */}}

{{- define "fedq.env" -}}
{{- $role := get (first .).Values (last .) -}}
- {name: FEDQ_METRICS, value: "0.0.0.0:9470"}
{{- if $role.brokerSecret.name }}
- name: FEDQ_BROKER
  valueFrom:
    secretKeyRef: {{ toJson $role.brokerSecret }}
{{- end }}
{{- range $role.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "fedq.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range (get (first .).Values (last .)).volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "fedq.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range (get (first .).Values (last .)).volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
