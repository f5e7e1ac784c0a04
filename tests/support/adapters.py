"""Adapters as peft itself writes them."""

import peft
import torch
from transformers import AutoModelForCausalLM


def saved_adapter(base, folder, settings=None):
    """Saves a random adapter for the model in the folder `base`. Returns its folder's name, and peft's model."""
    settings = settings or peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    torch.manual_seed(1)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder), model
