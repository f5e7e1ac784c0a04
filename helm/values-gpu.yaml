# For nodes of 8 GPUs. As it stands it tries a cluster out, with the demo on two such nodes. For a config of yours, add
# the output of `instar helm-values CONFIG.toml --gpus 8` after this file. The trainer's requests are for 8 ranks.
config: |
  model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  agent.path = "/opt/instar/examples/addition/agent.py"
  data.train = "/opt/instar/examples/addition/train.jsonl"
  rollout = { groups_per_step = 64, max_new_tokens = 16, ahead = "auto" }
  engine = { backend = "vllm", replicas = 8 }
  train = { steps = 40, lr = 1e-5, ranks = 8 }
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

storage:
  run: { size: 500Gi } # enough for a model of 14B, or for LoRA on any that fits
