{{- if not .Values.bus.url }}
{{- $name := printf "%s-bus" (include "instar.name" .) }}
{{- /* Beside the trajectories that it keeps, the bus holds tasks, large messages and groups that wait for the trainer. */}}
{{- $neededGiB := mulf .Values.plan.retentionGiB 1.5 }}
{{- if lt (divf (include "instar.bytes" .Values.bus.size) (include "instar.bytes" "1Gi")) $neededGiB }}
{{- fail (printf "the config's bus.retention_gb needs %vGi, and bus.size is %s: raise the one, or lower the other" $neededGiB .Values.bus.size) }}
{{- end }}
{{- if not .Values.bus.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "instar.labels" . | nindent 4 }}
data:
  {{- /* It starts with a letter, or nats-server would read a number. */}}
  {{- $new := printf "t%s" (randAlphaNum 47) | b64enc }}
  INSTAR_BUS_TOKEN: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "INSTAR_BUS_TOKEN" $new | quote }}
---
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Delete } # the run's folder has all that matters
  selector:
    matchLabels:
      {{- include "instar.labels" . | nindent 6 }}
      app.kubernetes.io/component: bus
  template:
    metadata:
      {{- include "instar.podMetadata" (dict "root" . "component" "bus" "settings" .Values.bus) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "instar.podSecurity" . | nindent 6 }}
      {{- include "instar.placement" .Values.bus | indent 6 }}
      containers:
        - name: bus
          image: {{ quote .Values.bus.image }}
          command: [nats-server, --config, /instar/config/nats.conf]
          envFrom:
            - secretRef: { name: {{ include "instar.busSecret" . | quote }} }
          ports:
            - { name: client, containerPort: 4222 }
            - { name: health, containerPort: 8222 }
          readinessProbe: { httpGet: { path: /healthz, port: health }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: "/healthz?js-enabled-only=true", port: health }, timeoutSeconds: 10, failureThreshold: 30 }
          resources: {{ toJson .Values.bus.resources }}
          {{- include "instar.containerSecurity" .Values.bus | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /instar/config, readOnly: true }
            - { name: store, mountPath: /store }
      volumes:
        - { name: config, configMap: { name: {{ include "instar.name" . }}-config } }
  volumeClaimTemplates:
    - metadata: { name: store }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ quote .Values.bus.size }} } }
        {{- with .Values.bus.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "instar.labels" . | nindent 4 }}
spec:
  ports: [{ name: client, port: 4222 }]
  selector:
    {{- include "instar.labels" . | nindent 4 }}
    app.kubernetes.io/component: bus
{{- end }}
