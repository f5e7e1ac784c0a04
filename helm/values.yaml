# Built from the Dockerfile, and pushed to a registry of yours.
image:
  repository: instar
  tag: "0.1.0"
  pullPolicy: IfNotPresent
  pullSecrets: []

# `instar helm-values CONFIG.toml` writes the next three. These run the demo, on CPUs.
config: |
  model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  agent.path = "/opt/instar/examples/addition/agent.py"
  data.train = "/opt/instar/examples/addition/train.jsonl"
  rollout = { groups_per_step = 4, max_new_tokens = 16 }
  train = { steps = 40, lr = 1e-5 }
files: {} # path to text, under /instar/project
plan:
  agentPool: { replicas: 1, gpus: 0 }
  router: { replicas: 1, gpus: 0 }
  broadcaster: { replicas: 1, gpus: 0 }
  engine: { replicas: 1, gpus: 0 }
  frozen: { replicas: 0, gpus: 0 }
  trainer: { replicas: 1, ranks: 1, gpus: 0 } # pods, and each one's ranks and GPUs
  diskGiB: 0 # what checkpoints and the final model take; a smaller storage.run.size is refused
  retentionGiB: 1 # the config's bus.retention_gb; a bus.size below 1.5 times that is refused

# Each workload, and the bus, takes resources, nodeSelector, tolerations, affinity, runtimeClassName, priorityClassName,
# schedulerName, podLabels, podAnnotations and its container's securityContext. All but the bus take sharedMemory. The
# plan adds the GPUs. The Job that cleans up has the broadcaster's settings.
agentPool:
  resources: { requests: { cpu: "1", memory: 2Gi } }
router:
  resources: { requests: { cpu: 250m, memory: 256Mi } }
broadcaster:
  resources: { requests: { cpu: 100m, memory: 256Mi } }
engine: # also for the frozen model's engines
  resources: { requests: { cpu: "2", memory: 4Gi } }
  sharedMemory: 1Gi
trainer:
  resources: { requests: { cpu: "2", memory: 6Gi } }
  sharedMemory: 1Gi
  restarts: 10 # for each pod, before the run counts as failed
  saveSeconds: 600 # to finish a step and save, after SIGTERM
gpuResource: nvidia.com/gpu

# For every Instar container: a hub token, say, or a volume with large data.
env: []
envFrom: []
volumes: []
volumeMounts: []
user: 1000

storage:
  run:
    shared: false # asks for ReadWriteMany even with one trainer pod, so that an upgrade can add more
    existingClaim: ""
    storageClass: ""
    size: 50Gi
  modelCache:
    existingClaim: "" # ReadWriteMany. With none, each pod downloads for itself

bus:
  url: "" # of a NATS server with JetStream. With none, the chart runs one
  existingSecret: "" # with INSTAR_BUS_TOKEN or, for your own server, the other INSTAR_BUS_ variables
  image: nats:2.10-alpine
  storageClass: ""
  size: 10Gi
  resources: { requests: { cpu: 500m, memory: 1Gi } }

# Scales engines on their queues. It needs an adapter that serves instar_open_requests as a pod metric.
autoscaler:
  enabled: false
  minReplicas: 1
  maxReplicas: 16
  requestsPerEngine: 128

networkPolicy:
  enabled: true
  scrapers: # NetworkPolicy peers that may read metrics
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }

serviceMonitor:
  enabled: false
  labels: {}
