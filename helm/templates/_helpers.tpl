{{/* Short enough for the trainer's host names, and safe as a run's name. */}}
{{- define "instar.name" -}}
{{- if not (regexMatch "^[a-z].{0,35}$" .Release.Name) }}{{ fail "the release's name must start with a letter, and have at most 36 characters" }}{{ end -}}
{{ .Release.Name | replace "." "-" }}
{{- end }}

{{- define "instar.labels" -}}
app.kubernetes.io/name: instar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Changes with all that the trainer's Job holds. A Job cannot be changed, so another one takes its place. */}}
{{- define "instar.revision" -}}
{{- $own := pick .Values "image" "config" "files" "trainer" "gpuResource" "env" "envFrom" "volumes" "volumeMounts" "user" -}}
{{- $claims := list .Values.storage.run.existingClaim .Values.storage.modelCache.existingClaim -}}
{{ list $own $claims .Values.plan.trainer .Values.bus.url .Values.bus.existingSecret .Chart.Version | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "instar.trainerJob" -}}
{{ include "instar.name" . }}-trainer-{{ include "instar.revision" . }}
{{- end }}

{{/* The Deployments, as a map from their name's end to their key in the plan. */}}
{{- define "instar.deployments" -}}
{{- range $part, $key := dict "agent-pool" "agentPool" "router" "router" "broadcaster" "broadcaster" "engine" "engine" "frozen" "frozen" }}
{{- if (index $.Values.plan $key).replicas }}
{{ $part }}: {{ $key }}
{{- end }}
{{- end }}
{{- end }}

{{/* A size such as "10Gi", in whole bytes. */}}
{{- define "instar.bytes" -}}
{{- $units := dict "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{ mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[A-Za-z]+" .)) | int64 }}
{{- end }}

{{/*
The most bytes that the bus stores: its claim, less a tenth for the file system. nats-server's own choice is 75 % of
what is free when it starts, which after a restart can be less than it already holds.
*/}}
{{- define "instar.busStoreBytes" -}}
{{ include "instar.bytes" .Values.bus.size | mulf 0.9 | int64 }}
{{- end }}

{{- define "instar.busSecret" -}}
{{ .Values.bus.existingSecret | default (printf "%s-bus" (include "instar.name" .)) }}
{{- end }}

{{- define "instar.podSecurity" -}}
enableServiceLinks: false # they would set variables such as INSTAR_BUS_PORT and VLLM_PORT
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int .Values.user }}
  runAsGroup: {{ int .Values.user }}
  fsGroup: {{ int .Values.user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes a workload's settings, whose own securityContext goes over the strict one. */}}
{{- define "instar.containerSecurity" -}}
{{- $strict := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
securityContext: {{ mergeOverwrite $strict (.securityContext | default dict) | toJson }}
{{- end }}

{{- define "instar.image" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "instar.placement" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" "schedulerName" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* A pod's metadata. Takes root, component, settings and annotations. The chart's own keys win over the settings'. */}}
{{- define "instar.podMetadata" -}}
{{- $labels := set (include "instar.labels" .root | fromYaml) "app.kubernetes.io/component" .component -}}
labels: {{ merge $labels (.settings.podLabels | default dict) | toJson }}
{{- with merge (.annotations | default dict) (.settings.podAnnotations | default dict) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* A service's pod. Takes root, role, settings, plan, command and flags. */}}
{{- define "instar.pod" -}}
{{- $values := .root.Values }}
{{- $name := include "instar.name" .root }}
{{- $trains := eq .role "trainer" }}
{{- $resources := deepCopy (.settings.resources | default dict) }}
{{- if .plan.gpus }}
{{- $resources = merge (dict "limits" (dict $values.gpuResource (int .plan.gpus))) $resources }}
{{- end -}}
automountServiceAccountToken: false
{{ include "instar.podSecurity" .root }}
{{- include "instar.placement" .settings }}
containers:
  - name: {{ .role }}
    {{- include "instar.image" .root | nindent 4 }}
    command: {{ toJson .command }}
    args: {{ concat (list "serve" .role "/instar/config/run.toml" (printf "run.name=%s" $name) (printf "run.dir=/instar/runs/%s" $name) "bus.url=" "--id" "$(POD_NAME)" "--host" "$(POD_IP)" "--port" "9400") .flags | toJson }}
    env:
      - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
      - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
      - { name: INSTAR_BUS_URL, value: {{ $values.bus.url | default (printf "nats://%s-bus:4222" $name) | quote }} }
      {{- /* Most caches follow HOME. FlashInfer's would lie in its package of precompiled kernels, on the read-only root. */}}
      {{- $defaults := dict "HOME" "/tmp" "USER" "instar" "HF_HOME" "/instar/cache" "FLASHINFER_CUBIN_DIR" "/instar/cache/flashinfer" "PYTHONUNBUFFERED" "1" }}
      {{- range $values.env }}
      {{- $_ := unset $defaults .name }}{{/* server-side apply refuses a name that comes twice */}}
      {{- end }}
      {{- range $variable, $value := $defaults }}
      - { name: {{ $variable }}, value: {{ quote $value }} }
      {{- end }}
      {{- if not .plan.gpus }}
      - { name: CUDA_VISIBLE_DEVICES, value: "" }
      {{- end }}
      {{- if le (int .plan.ranks) 1 }}
      - { name: OMP_NUM_THREADS, valueFrom: { resourceFieldRef: { resource: requests.cpu } } }
      {{- end }}
      {{- if $trains }}
      - name: NODE_RANK
        valueFrom: { fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" } }
      - { name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "{{ int .settings.saveSeconds }}" }
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    envFrom:
      {{- if or $values.bus.existingSecret (not $values.bus.url) }}
      - secretRef: { name: {{ include "instar.busSecret" .root | quote }} }
      {{- end }}
      {{- range $values.envFrom }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - { name: metrics, containerPort: 9400 }
    {{- /* Of a trainer's pods only the first listens, and only while its loop holds the run. */}}
    {{- if or (not $trains) (eq (int .plan.replicas) 1) }}
    readinessProbe: { httpGet: { path: /readyz, port: metrics }, periodSeconds: 10, timeoutSeconds: 5 }
    {{- end }}
    {{- if not $trains }}
    startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 180 }
    livenessProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 8 }
    {{- end }}
    resources: {{ toJson $resources }}
    {{- include "instar.containerSecurity" .settings | nindent 4 }}
    volumeMounts:
      - { name: config, mountPath: /instar/config, readOnly: true }
      - { name: cache, mountPath: /instar/cache }
      - { name: tmp, mountPath: /tmp }
      - { name: shm, mountPath: /dev/shm }
      {{- if $values.files }}
      - { name: project, mountPath: /instar/project, readOnly: true }
      {{- end }}
      {{- if $trains }}
      - { name: runs, mountPath: /instar/runs }
      {{- end }}
      {{- range $values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - { name: config, configMap: { name: {{ $name }}-config } }
  - { name: tmp, emptyDir: {} }
  - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ .settings.sharedMemory | default "256Mi" | quote }} } }
  {{- with $values.storage.modelCache.existingClaim }}
  - { name: cache, persistentVolumeClaim: { claimName: {{ quote . }} } }
  {{- else }}
  - { name: cache, emptyDir: {} }
  {{- end }}
  {{- if $values.files }}
  - name: project
    configMap:
      name: {{ $name }}-project
      items:
        {{- range $path, $_ := $values.files }}
        - { key: {{ sha1sum $path | quote }}, path: {{ quote $path }} }
        {{- end }}
  {{- end }}
  {{- if $trains }}
  - { name: runs, persistentVolumeClaim: { claimName: {{ $values.storage.run.existingClaim | default (printf "%s-runs" $name) | quote }} } }
  {{- end }}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
