"""Tiny random models, a tokenizer for them, and the plain Transformers forward that results are held to."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from instar.batch import Batch
from instar_protocol.messages import NO_VERSION, Episode, Group, Prompt, Segment

VOCABULARY = 300
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Each has something that a packed forward pass could get wrong.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tiny_tokenizer(chat_template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|bos|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "the user assistant system tool what is answer number again thing next that saw was right wrong"
    backend.train_from_iterator([words, "the\nuser\nassistant"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|im_end|>", chat_template=chat_template
    )


def tiny_model(family="llama", seed=0, **settings):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,  # large enough that a wrong context changes log-probs visibly
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **(sizes | FAMILIES[family] | settings))
    return AutoModelForCausalLM.from_config(config).eval()


def plain_logprobs(model, token_ids, temperature=1.0):
    """For each token, its log-prob after those before it; 0 for the first."""
    ids = torch.as_tensor(np.array(token_ids), device=model.device).long()
    heat = torch.as_tensor(np.array(temperature, np.float32), device=model.device).expand(len(ids))[1:, None]
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    chosen = (logits / torch.where(heat > 0, heat, 1.0)).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    return torch.cat([chosen.new_zeros(1), chosen])


def segment(token_ids, loss_mask, logprobs=-1.0, versions=0, temperatures=1.0):
    mask = np.array(loss_mask, bool)
    return Segment(
        np.array(token_ids, np.int32),
        mask,
        np.where(mask, logprobs, 0).astype(np.float32),
        np.where(mask, versions, NO_VERSION).astype(np.int32),
        np.where(mask, temperatures, 0).astype(np.float32),
    )


def batch_of(*episodes, version=0, max_lag=8):
    """One group. Each episode is a segment, or a list of them."""
    listed = [e if isinstance(e, list) else [e] for e in episodes]
    played = [Episode(f"e{i}", float(i), float(i), "done", segments, []) for i, segments in enumerate(listed)]
    return Batch(1, version, [Group("task", "train", Prompt("prompt"), played)], max_lag)
