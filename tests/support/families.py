"""A tiny random checkpoint of each supported model family, stored as that family's published ones are."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny import CHATML, tiny_tokenizer

# Heads and widths are the smallest that vLLM's kernels take.
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TIED = {"tie_word_embeddings": True}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
NORMALIZED = {"norm_topk_prob": True}
SHARED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 40.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [6, 5, 5]}
QWEN_3_ROPE = {"rope_parameters": MROPE | {"mrope_interleaved": True}}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": QWEN_3_ROPE["rope_parameters"] | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_2_TOWER = QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
QWEN_3_TOWER = QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16}
DEEP_STACK = QWEN_3_TOWER | {"deepstack_visual_indexes": [0]}
GEMMA = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
SIGLIP = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict = field(default_factory=dict)
    vision: dict | None = None


FAMILIES = {
    "Llama": Family("llama", TIED),
    "Mistral": Family("mistral", {"sliding_window": 8}),
    "Qwen2.5": Family("qwen2", {"num_attention_heads": 2} | TIED),
    "Qwen3": Family("qwen3", TIED),
    "Qwen3-MoE": Family("qwen3_moe", QWEN_EXPERTS | NORMALIZED),
    "Qwen3.5": Family("qwen3_5", HYBRID | TIED, QWEN_3_TOWER),
    "Qwen3.5-MoE": Family("qwen3_5_moe", HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_3_TOWER),
    "Qwen2.5-VL": Family("qwen2_5_vl", {"num_attention_heads": 2, "rope_parameters": MROPE} | TIED, QWEN_2_TOWER),
    "Qwen3-VL": Family("qwen3_vl", QWEN_3_ROPE | TIED, DEEP_STACK),
    "Qwen3-VL-MoE": Family("qwen3_vl_moe", QWEN_3_ROPE | QWEN_EXPERTS | NORMALIZED, DEEP_STACK),
    "Gemma 3": Family("gemma3", GEMMA | TIED, SIGLIP | {"image_size": 16, "patch_size": 4, "vision_use_head": False}),
    "Gemma 3 (text)": Family("gemma3_text", GEMMA | TIED),
    "gpt-oss": Family(
        "gpt_oss",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,  # as wide as the model, as in the real ones, so that no shape betrays a transpose
            "sliding_window": 8,
            "swiglu_limit": 7.0,
            "max_position_embeddings": 131072,
        },
    ),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        SHARED_EXPERTS
        | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 512, "head_dim": 64}
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
        | {"max_position_embeddings": 163840, "rope_parameters": DEEPSEEK_YARN},
    ),
    "GLM-4.5": Family("glm4_moe", SHARED_EXPERTS | {"attention_bias": True, "use_qk_norm": True}),
    "Granite": Family(
        "granite",
        {"num_attention_heads": 2, "logits_scaling": 2.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5}
        | {"embedding_multiplier": 3.0}
        | TIED,
    ),
}


def family_model(name, seed=0):
    """The model in bfloat16 and its processor. No weight is a constant, so that no tensor can go stale unseen."""
    family = FAMILIES[name]
    processor, token_ids = _processor(family)
    text = TEXT | family.text
    if family.vision is None:
        config = transformers.AutoConfig.for_model(family.model_type, **text)
        kind = transformers.AutoModelForCausalLM
    else:
        text.setdefault("tie_word_embeddings", False)
        parts = {
            "text_config": text,
            "vision_config": family.vision,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        config = transformers.AutoConfig.for_model(family.model_type, **parts, **token_ids)
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = kind.from_config(config).eval()
    for tensor in model.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    return model, processor


def family_checkpoint(name, folder, seed=0):
    """Returns the folder's name."""
    model, processor = family_model(name, seed)
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    path = Path(folder, "model.safetensors")
    save_file(_as_published(model, load_file(path)), path, {"format": "pt"})
    return str(folder)


def _as_published(model, saved):
    """Transformers saves some families in another form than their makers have published them in."""
    others = {key: tensor for key, tensor in saved.items() if ".experts." not in key}
    fused = {key: tensor for key, tensor in model.state_dict().items() if ".experts." in key}
    match model.config.model_type:
        case "gemma3":
            return {key.replace("vision_tower.", "vision_tower.vision_model."): t for key, t in saved.items()}
        case "qwen3":  # its tied head is stored a second time
            return saved | {"lm_head.weight": saved["model.embed_tokens.weight"].clone()}
        case "qwen3_vl_moe":
            return others | {key: tensor.mT.contiguous() for key, tensor in fused.items()}
        case "qwen3_5" | "qwen3_5_moe":  # with a head for multi-token prediction, which Transformers does not load
            return others | fused | {"mtp.norm.weight": torch.ones(TEXT["hidden_size"], dtype=torch.bfloat16)}
    return saved


def _processor(family):
    """Also the ids that the model's config must know."""
    if family.vision is None:
        return tiny_tokenizer(), {}
    return _gemma_processor() if family.model_type == "gemma3" else _qwen_processor(family.model_type)


def _template(image):
    parts = "{% for p in m.content %}{{ '" + image + "' if p.type == 'image' else p.text }}{% endfor %}"
    return CHATML.replace(
        "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )


def _qwen_processor(model_type):
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = tiny_tokenizer(template)
    special = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{token}|>" for token in special.values()]})
    sizes = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
    if model_type == "qwen2_5_vl":
        kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor(**sizes)
    else:
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor(**sizes)
    processor = kind(transformers.Qwen2VLImageProcessor(**sizes), tokenizer, videos, chat_template=template)
    return processor, {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{t}|>") for key, t in special.items()}


def _gemma_processor():
    template = _template("<start_of_image>")
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tiny_tokenizer(template, extra_special_tokens=special)
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # vLLM merges these around an image
    pictures = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(pictures, tokenizer, template, image_seq_length=4)
    token_ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in special.items()}
    return processor, token_ids | {"mm_tokens_per_image": 4}
