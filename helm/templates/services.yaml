{{- $name := include "instar.name" . }}
{{- $revision := include "instar.revision" . }}
{{- range $part, $key := include "instar.deployments" . | fromYaml }}
{{- $plan := index $.Values.plan $key }}
{{- $frozen := eq $part "frozen" }}
{{- $role := ternary "engine" $part $frozen }}
{{- /* A scale by hand, by the autoscaler or at the run's end stands, until the plan changes or the run goes on. */}}
{{- $replicas := int $plan.replicas }}
{{- with lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" $name $part) }}
{{- $samePlan := eq (index .metadata.annotations "instar/planned-replicas") (toString $replicas) }}
{{- $sameRun := eq (index .spec.template.metadata.annotations "instar/revision") $revision }}
{{- if ternary $sameRun $samePlan (not .spec.replicas) }}
{{- $replicas = int .spec.replicas }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $part }}
  labels: {{- include "instar.labels" $ | nindent 4 }}
  annotations:
    instar/planned-replicas: "{{ int $plan.replicas }}"
spec:
  replicas: {{ $replicas }}
  {{- if eq $part "broadcaster" }}
  strategy: { type: Recreate }
  {{- else }}
  strategy: { rollingUpdate: { maxSurge: 0, maxUnavailable: 100% } } # no pod may play by the old config
  {{- end }}
  selector:
    matchLabels:
      {{- include "instar.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $part }}
  template:
    metadata:
      {{- $settings := index $.Values (ternary "engine" $key $frozen) }}
      {{- include "instar.podMetadata" (dict "root" $ "component" $part "settings" $settings "annotations" (dict "instar/revision" $revision)) | nindent 6 }}
    spec:
      {{- $flags := ternary (list "--frozen") list $frozen }}
      {{- include "instar.pod" (dict "root" $ "role" $role "settings" $settings "plan" $plan "command" (list "instar") "flags" $flags) | nindent 6 }}
{{- end }}
{{- if .Values.autoscaler.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-engine
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-engine }
  minReplicas: {{ int .Values.autoscaler.minReplicas }} # it leaves a Deployment of 0 alone
  maxReplicas: {{ int .Values.autoscaler.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: { name: instar_open_requests }
        target: { type: AverageValue, averageValue: "{{ int .Values.autoscaler.requestsPerEngine }}" }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 900 } # queues empty once in each step
{{- end }}
