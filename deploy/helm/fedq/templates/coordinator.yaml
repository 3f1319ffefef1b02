{{- $it := list . "coordinator" }}
{{- with .Values.coordinator }}
{{- if .enabled }}
{{- if not .brokerSecret.name }}
{{- fail "set coordinator.brokerSecret.name, or coordinator.enabled=false for workers alone" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fedq.metadata" $it | nindent 2 }}
spec:
  # The state folder admits one process at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "fedq.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "fedq.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "fedq.pod" $it | nindent 6 }}
      containers:
        - name: coordinator
          args: [coordinator]
          {{- include "fedq.container" $it | nindent 10 }}
          resources: {{ toJson .resources }}
          env:
            - {name: FEDQ_STATE, value: /var/lib/fedq}
            {{- with .admins }}
            - {name: FEDQ_ADMIN, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .sites }}
            - {name: FEDQ_SITE, value: {{ join "," . | quote }}}
            {{- end }}
            {{- include "fedq.env" $it | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fedq}
            {{- include "fedq.volumeMounts" $it | nindent 12 }}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ .existingClaim | default (include "fedq.name" $it) | quote }}
        {{- include "fedq.volumes" $it | nindent 8 }}
---
# For KEDA. The status page has no login, so it stays on the pod's loopback.
apiVersion: v1
kind: Service
metadata:
  {{- include "fedq.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "fedq.selector" $it | nindent 4 }}
  ports:
    - {name: metrics, port: 9470, targetPort: metrics}
{{- if not .existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fedq.metadata" $it | nindent 2 }}
  annotations:
    # It holds every run, and the privacy ledgers.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .storage.size | default "50Gi" | quote }}
{{- else if or .storage.size .storage.className }}
{{- fail "coordinator.storage has no effect on an existingClaim; leave one of them out" }}
{{- end }}
{{- end }}
{{- end }}
