"""Tiny mixtures of experts, one for each kind of router."""

from tiny import tiny_model

MOE = {
    "qwen3_moe": {"num_experts": 8, "mlp_only_layers": [0], "num_hidden_layers": 3},
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}
MOE["deepseek_v2"] = MOE["deepseek_v3"] | {"topk_method": "group_limited_greedy", "intermediate_size": 16}


def moe(family="qwen3_moe", seed=0):
    """Returns a tiny random mixture of experts of this family."""
    return tiny_model(family, seed, **MOE[family])
