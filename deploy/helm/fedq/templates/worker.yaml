{{- $it := list . "worker" }}
{{- with .Values.worker }}
{{- if .enabled }}
{{- if not (or .siteSecret.name .brokerSecret.name) }}
{{- fail "set worker.siteSecret.name or worker.brokerSecret.name" }}
{{- end }}
{{- if and (or .dataClaim .stateClaim) (not .siteSecret.name) }}
{{- fail "worker.dataClaim and worker.stateClaim are for a site's file; set worker.siteSecret.name" }}
{{- end }}
{{- $resources := deepCopy (.resources | default dict) }}
{{- if .gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" .gpus)) }}
{{- end }}
{{- if not (hasKey (merge (dict) ($resources.requests | default dict) ($resources.limits | default dict)) "ephemeral-storage") }}
{{- /* Each GPU's worker keeps its cache in /tmp, and needs some room beside it. */}}
{{- $cache := 4096 }}
{{- range .env }}
{{- if and (eq .name "FEDQ_CACHE_MB") .value }}
{{- $cache = int .value }}
{{- end }}
{{- end }}
{{- $disk := printf "%dMi" (mul (add $cache 1024) (max 1 .gpus)) }}
{{- $resources = mergeOverwrite $resources (dict "requests" (dict "ephemeral-storage" $disk)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fedq.metadata" $it | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ kindIs "invalid" .replicas | ternary 2 .replicas }}
  {{- else if not (kindIs "invalid" .replicas) }}
  {{- fail "worker.replicas has no effect with autoscaling; leave it out" }}
  {{- end }}
  # A new pod may have no GPU to run on until an old one has stopped.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  selector:
    matchLabels:
      {{- include "fedq.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "fedq.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "fedq.pod" $it | nindent 6 }}
      # Time to hand back a task that outlasts the grace period.
      terminationGracePeriodSeconds: {{ add .graceSeconds 15 }}
      containers:
        - name: worker
          args: [worker]
          {{- include "fedq.container" $it | nindent 10 }}
          resources: {{ toJson $resources }}
          env:
            - {name: FEDQ_GRACE, value: "{{ int .graceSeconds }}"}
            {{- if .gpus }}
            - {name: FEDQ_DEVICE, value: all}
            {{- end }}
            {{- if .siteSecret.name }}
            - {name: FEDQ_CONFIG, value: /site/site.toml}
            {{- end }}
            {{- include "fedq.env" $it | nindent 12 }}
          volumeMounts:
            {{- if .siteSecret.name }}
            - {name: site, mountPath: /site/site.toml, subPath: site.toml, readOnly: true}
            {{- end }}
            {{- if .dataClaim }}
            - {name: data, mountPath: /site/data, readOnly: true}
            {{- end }}
            {{- if .stateClaim }}
            - {name: state, mountPath: /site/state}
            {{- end }}
            {{- include "fedq.volumeMounts" $it | nindent 12 }}
      volumes:
        {{- if .siteSecret.name }}
        - name: site
          secret:
            secretName: {{ quote .siteSecret.name }}
            items: [{key: {{ quote .siteSecret.key }}, path: site.toml}]
        {{- end }}
        {{- with .dataClaim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- with .stateClaim }}
        - name: state
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- include "fedq.volumes" $it | nindent 8 }}
{{- end }}
{{- end }}
