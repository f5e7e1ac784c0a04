{{- $name := include "instar.name" . }}
{{- $job := include "instar.trainerJob" . }}
{{- $plan := .Values.plan.trainer }}
{{- $pods := int $plan.replicas }}
{{- $command := list "instar" }}
{{- if gt (mul $pods $plan.ranks) 1 }}
{{- $first := ternary (printf "%s-0.%s-trainer" $job $name) "127.0.0.1" (gt $pods 1) }}
{{- $command = list "torchrun" "--nnodes" (toString $pods) "--nproc-per-node" (toString (int $plan.ranks)) "--node-rank" "$(NODE_RANK)" "--master-addr" $first "--master-port" "29500" "-m" "instar_services" }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $pods }}
  parallelism: {{ $pods }}
  backoffLimit: {{ mul $pods .Values.trainer.restarts }} # one pod's end takes the others with it
  podReplacementPolicy: Failed # not while the old one still saves
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    metadata:
      {{- include "instar.podMetadata" (dict "root" . "component" "trainer" "settings" .Values.trainer) | nindent 6 }}
    spec:
      restartPolicy: Never
      subdomain: {{ $name }}-trainer
      terminationGracePeriodSeconds: {{ int .Values.trainer.saveSeconds }}
      {{- include "instar.pod" (dict "root" . "role" "trainer" "settings" .Values.trainer "plan" $plan "command" $command "flags" list) | nindent 6 }}
---
apiVersion: v1
kind: Service # gives the pods the names by which they meet
metadata:
  name: {{ $name }}-trainer
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "instar.labels" . | nindent 4 }}
    app.kubernetes.io/component: trainer
{{- if not .Values.storage.run.existingClaim }}
{{- $size := .Values.storage.run.size }}
{{- $gib := divf (include "instar.bytes" $size) (include "instar.bytes" "1Gi") }}
{{- if lt $gib (float64 .Values.plan.diskGiB) }}
{{- fail (printf "checkpoints and the final model take %vGi, and storage.run.size is %s: raise it, or lower train.keep_checkpoints" .Values.plan.diskGiB $size) }}
{{- end }}
{{- $wanted := ternary "ReadWriteMany" "ReadWriteOnce" (or (gt $pods 1) .Values.storage.run.shared) }}
{{- $mode := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (printf "%s-runs" $name) | dig "spec" "accessModes" (list $wanted) | first }}
{{- if and (ne $mode $wanted) (eq $mode "ReadWriteOnce") }}
{{- fail (printf "the claim %s-runs serves one pod and cannot change: copy it to a ReadWriteMany claim, and name that in storage.run.existingClaim" $name) }}
{{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-runs
  labels: {{- include "instar.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # it holds the trained model
spec:
  accessModes: [{{ $mode }}]
  resources: { requests: { storage: {{ quote .Values.storage.run.size }} } }
  {{- with .Values.storage.run.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
