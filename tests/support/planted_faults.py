"""The faults that must stop a bfloat16 run at the first push that they affect, on any engine."""

import pytest
import torch

from instar import InstarError, Policy
from tiny import tiny_model, tiny_tokenizer

NORM = "model.layers.1.post_attention_layernorm.weight"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"
# What is wrong, the tensor in the trainer's memory that then changes, and what the error must say.
FAULTS = {
    "skipped norm": (NORM, NORM),
    "skipped expert": ("model.layers.1.mlp.experts.gate_up_proj", EXPERT),
    "ignored push": (NORM, "has not loaded the push"),
    "stale tied head": ("model.embed_tokens.weight", "lm_head.weight"),
}
SKIPPED = {"skipped norm": NORM, "skipped expert": EXPERT}


def tied_moe(seed=0):
    """Returns a tiny mixture of experts whose head is tied to its embedding."""
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64, "num_experts": 8}
    return tiny_model("qwen3_moe", seed, **sizes, tie_word_embeddings=True, initializer_range=0.1)


def assert_stops_the_run(cluster, fault, plant):
    """After two sound pushes, the fault is planted and two values move by one step, which no log-prob would show."""
    changed, named = FAULTS[fault]
    policy = Policy.wrap(tied_moe().bfloat16(), tiny_tokenizer(), dtype="bfloat16")
    with cluster.connect(dir=cluster.folder / fault) as run:
        run.publish(policy)
        version = run.publish(policy)
        plant()
        weight = policy.model.get_parameter(changed).data
        if weight.ndim == 3:  # fused experts
            weight = weight[5]
        row = weight[-1] if weight.ndim == 2 else weight
        bits = row.bfloat16()
        bits.view(torch.int16)[[3, 7]] += torch.tensor([1, -1], dtype=torch.int16)  # a plain sum would stay the same
        row.copy_(bits)
        with pytest.raises(InstarError, match=f"engine-0 does not hold version {version + 1}") as failure:
            run.publish(policy)
    assert named in str(failure.value)
