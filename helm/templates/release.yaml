{{- $name := include "instar.name" . }}
{{- $job := include "instar.trainerJob" . }}
{{- $deployments := list }}
{{- range $part, $_ := include "instar.deployments" . | fromYaml }}
{{- $deployments = append $deployments (printf "%s-%s" $name $part) }}
{{- end }}
{{- if $deployments }}
apiVersion: batch/v1
kind: Job # frees the GPUs when training has ended. No user's code runs in it, so it alone has a token
metadata:
  name: {{ $name }}-release-{{ list $job $deployments .Values.broadcaster | toJson | sha256sum | trunc 8 }}
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  backoffLimit: 1000
  template:
    metadata:
      {{- include "instar.podMetadata" (dict "root" . "component" "release" "settings" .Values.broadcaster) | nindent 6 }}
    spec:
      restartPolicy: OnFailure
      serviceAccountName: {{ $name }}-release
      {{- include "instar.podSecurity" . | nindent 6 }}
      {{- include "instar.placement" .Values.broadcaster | indent 6 }}
      containers:
        - name: release
          {{- include "instar.image" . | nindent 10 }}
          command: {{ concat (list "python3" "/instar/config/release.py" $job) $deployments | toJson }}
          resources: { requests: { cpu: 10m, memory: 32Mi } }
          {{- include "instar.containerSecurity" .Values.broadcaster | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /instar/config, readOnly: true }
      volumes:
        - { name: config, configMap: { name: {{ $name }}-config } }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-release
  labels: {{- include "instar.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-release
  labels: {{- include "instar.labels" . | nindent 4 }}
rules:
  - { apiGroups: [batch], resources: [jobs], resourceNames: [{{ $job }}], verbs: [get] }
  - { apiGroups: [apps], resources: [deployments/scale], resourceNames: {{ toJson $deployments }}, verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-release
  labels: {{- include "instar.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-release }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}-release, namespace: {{ quote .Release.Namespace }} }
{{- end }}
