# For nodes of 8 GPUs. As it stands it runs examples/maths/gpu.toml on two of them, with its data on the claim
# `instar-data`. For a config of yours, add the output of `instar helm-values CONFIG.toml --gpus 8` after this file.
config: |
  model.name = "Qwen/Qwen3-4B"
  agent = { path = "/opt/instar/examples/maths/agent.py", timeout = 1800, concurrency = 2048 }
  data = { train = "/data/train.jsonl", eval = "/data/eval.jsonl" }
  rollout = { groups_per_step = 64, max_new_tokens = 8192, max_length = 10240, filter = "varied_scores" }
  engine = { backend = "vllm", replicas = 8 }
  train = { steps = 300, ranks = 8, micro_batch_tokens = 16384, activation_checkpointing = true, clip_high = 0.28, minibatches = 4 }
plan:
  engine: { replicas: 8, gpus: 1 }
  trainer: { replicas: 1, ranks: 8, gpus: 8 }

agentPool:
  resources: { requests: { cpu: "4", memory: 16Gi } }
engine:
  resources: { requests: { cpu: "6", memory: 48Gi } }
  sharedMemory: 16Gi
  tolerations: &gpu
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
trainer:
  resources: { requests: { cpu: "48", memory: 400Gi } }
  sharedMemory: 64Gi
  tolerations: *gpu

volumes:
  - { name: data, persistentVolumeClaim: { claimName: instar-data, readOnly: true } }
volumeMounts:
  - { name: data, mountPath: /data, readOnly: true }
storage:
  run: { size: 500Gi }
