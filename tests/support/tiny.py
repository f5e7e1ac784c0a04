"""Tiny random models, a tokenizer for them, and the plain Transformers forward that results are held to."""

import io

import numpy as np
import PIL.Image
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

from instar.batch import Batch
from instar_protocol.messages import NO_VERSION, Episode, Group, Image, Prompt, Segment

VOCABULARY = 300
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SEEING_CHATML = CHATML.replace(
    "{{ m.content }}", "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
)

# Each has something that a packed forward pass could get wrong.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tiny_tokenizer(chat_template=CHATML, **settings):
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
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|im_end|>", chat_template=chat_template, **settings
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
    config = AutoConfig.for_model(family, **(sizes | FAMILIES.get(family, {}) | settings))
    return AutoModelForCausalLM.from_config(config).eval()


def tiny_vision_model(seed=0):
    """An Idefics3, which is SmolVLM's family, and its processor."""
    tokenizer = tiny_tokenizer(SEEING_CHATML)
    pictures = Idefics3ImageProcessorPil(
        size={"longest_edge": 16}, max_image_size={"longest_edge": 16}, do_image_splitting=False
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<global-img>"]})
    processor = Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=SEEING_CHATML)
    text = tiny_model(vocab_size=len(tokenizer), head_dim=32, tie_word_embeddings=False).config
    vision = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        text_config=text,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    return Idefics3ForConditionalGeneration(config).eval(), processor


def picture(seed):
    """An image at position 1, the ids that stand for it, and the model's inputs for it."""
    image = PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    inputs = tiny_vision_model()[1](text="<image>", images=[image], return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    return Image(file.getvalue(), 1, 1 + len(ids)), ids, {"pixel_values": inputs["pixel_values"]}


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, token_ids, temperature=1.0, **inputs):
    """For each token, its log-prob after those before it; 0 for the first."""
    ids = torch.as_tensor(np.array(token_ids), device=model.device).long()
    heat = torch.as_tensor(np.array(temperature, np.float32), device=model.device).expand(len(ids))[1:, None]
    logits = model(input_ids=ids[None, :-1], use_cache=False, **inputs).logits[0].float()
    chosen = (logits / torch.where(heat > 0, heat, 1.0)).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    return torch.cat([chosen.new_zeros(1), chosen])


def segment(token_ids, loss_mask, logprobs=-1.0, versions=0, temperatures=1.0, **fields):
    mask = np.array(loss_mask, bool)
    return Segment(
        np.array(token_ids, np.int32),
        mask,
        np.where(mask, logprobs, 0).astype(np.float32),
        np.where(mask, versions, NO_VERSION).astype(np.int32),
        np.where(mask, temperatures, 0).astype(np.float32),
        **fields,
    )


def batch_of(*episodes, version=0, max_lag=8):
    """One group. Each episode is a segment, or a list of them."""
    listed = [e if isinstance(e, list) else [e] for e in episodes]
    played = [Episode(f"e{i}", float(i), float(i), "done", segments, []) for i, segments in enumerate(listed)]
    return Batch(1, version, [Group("task", "train", Prompt("prompt"), played)], max_lag)
