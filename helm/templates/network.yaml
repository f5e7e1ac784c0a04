{{- $name := include "instar.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{ name: metrics, port: 9400, targetPort: metrics }]
  selector: {{- include "instar.labels" . | nindent 4 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "instar.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "instar.labels" . | nindent 14 }}
      ports: [{ port: 4222 }]
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{ port: 9400 }]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # NCCL and gloo take any free port and ask for no secret, so only their members get in: no agent
metadata:
  name: {{ $name }}-shards
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  podSelector: &members
    matchLabels: {{- include "instar.labels" . | nindent 6 }}
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [trainer, engine] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *members
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge (include "instar.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "instar.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      relabelings: # to the labels of a run's targets.json, which the dashboard and the alerts use
        - sourceLabels: [__meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index]
          regex: "0?"
          action: keep
        - { sourceLabels: [__meta_kubernetes_pod_container_name], targetLabel: role }
        - { sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance }
        - { targetLabel: run, replacement: {{ quote $name }} }
{{- end }}
