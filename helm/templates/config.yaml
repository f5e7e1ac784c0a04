{{- $name := include "instar.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-config
  labels: {{- include "instar.labels" . | nindent 4 }}
data:
  run.toml: {{ toJson .Values.config }}
  release.py: {{ .Files.Get "release.py" | toJson }}
  nats.conf: |
    port: 4222
    http_port: 8222
    max_payload: 8MB
    jetstream { store_dir: /store, max_file_store: {{ include "instar.busStoreBytes" . }} }
    authorization { token: $INSTAR_BUS_TOKEN }
{{- with .Values.files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-project
  labels: {{- include "instar.labels" $ | nindent 4 }}
binaryData: # YAML cannot hold every character of users' text
  {{- range $path, $text := . }}
  {{ sha1sum $path | quote }}: {{ b64enc $text | quote }}
  {{- end }}
{{- end }}
