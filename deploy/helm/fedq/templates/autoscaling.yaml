{{- $it := list . "worker" }}
{{- with .Values.worker.autoscaling }}
{{- if and .enabled $.Values.worker.enabled }}
{{- $private := or $.Values.worker.dataClaim $.Values.worker.stateClaim }}
{{- if and (not .backlogUrl) (or $private (not $.Values.coordinator.enabled)) }}
{{- fail "set worker.autoscaling.backlogUrl; the default is the pool's, on this release's coordinator" }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "worker.autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
{{- $coordinator := printf "%s.%s.svc" (include "fedq.name" (list $ "coordinator")) $.Release.Namespace }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "fedq.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "fedq.name" $it }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 10
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson . }}
  {{- end }}
  # Not the queue's length: the coordinator holds the backlog, and keeps the queue short.
  # The larger answer wins, so `running` keeps as many workers as are busy.
  triggers:
    {{- $url := .backlogUrl | default (printf "http://%s:9470/backlog/pool" $coordinator) }}
    {{- range $figure, $each := dict "tasks" .tasksPerWorker "running" 1 }}
    - type: metrics-api
      metadata:
        url: {{ quote $url }}
        valueLocation: {{ $figure }}
        targetValue: {{ mul $each (max 1 $.Values.worker.gpus) | quote }}
    {{- end }}
{{- end }}
{{- end }}
