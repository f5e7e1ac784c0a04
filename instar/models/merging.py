"""Merges a peft adapter into its base model. From then on, the result is a model like any other."""

from typing import Any, NamedTuple

import torch

from instar_protocol.errors import InstarError, describe

_CHECK_TOKENS = 8
_TOLERANCE = 1e-3  # how far merging may move the logits, as a share of the largest
_MAX_CAUSE_LENGTH = 400


class Factors(NamedTuple):
    """What an adapter adds to a linear layer's weight: `up @ down`."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank], with LoRA's scale in it


class Merged(NamedTuple):
    """A model with an adapter in its weights."""

    model: Any
    factors: dict[str, Factors] | None  # by layer; None if the adapter changes more than such factors can say


@torch.no_grad()
def merge_adapter(base: Any, name: str) -> Merged:
    """Merges the adapter in a folder or on the hub into `base`, which must be in float32 and on the CPU.

    Raises InstarError unless the result computes what peft computes, and has the base's own tensors.
    """
    import peft  # takes seconds

    shapes = _shapes(base)
    input_ids = torch.arange(_CHECK_TOKENS)[None]
    try:
        settings = peft.PeftConfig.from_pretrained(name)
        if settings.is_prompt_learning:
            raise InstarError("it is a learned prompt, which changes no weights")
        adapted = peft.PeftModel(base, settings)
        report = adapted.load_adapter(name, "default", torch_device="cpu")
        if misfits := [*report.missing_keys, *report.unexpected_keys]:  # peft would only warn
            raise InstarError(f"its tensors do not fit that model, for example {misfits[0]}")
        expected = adapted.eval()(input_ids=input_ids).logits
        factors = _factors(base, settings)
        model = adapted.merge_and_unload(safe_merge=True).eval()
    except Exception as error:  # peft raises many kinds
        cause = str(error) if isinstance(error, InstarError) else " ".join(describe(error).split())
        raise InstarError(
            f"cannot merge the adapter {name} into {base.config.name_or_path}: {cause[:_MAX_CAUSE_LENGTH]}"
        ) from error

    error_share = (model(input_ids=input_ids).logits - expected).abs().max() / expected.abs().max()
    if _shapes(model) != shapes or not error_share <= _TOLERANCE:
        raise InstarError(
            f"the adapter {name} cannot be merged exactly, as when it changes tied embeddings or the vocabulary. "
            "Save it as a whole model with untied embeddings, and give that folder"
        )
    return Merged(model.requires_grad_(True), factors)


def _factors(model: Any, settings: Any) -> dict[str, Factors] | None:
    """Returns the factors of each adapted layer, if the adapter is plain LoRA on linear layers."""
    if settings.peft_type != "LORA" or settings.modules_to_save or settings.trainable_token_indices:
        return None
    changes_base = settings.init_lora_weights not in (True, False, "gaussian")  # as PiSSA does
    if changes_base or settings.bias != "none" or settings.lora_bias:
        return None
    factors = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        if type(layer.base_layer) is not torch.nn.Linear or layer.lora_variant:  # DoRA is such a variant
            return None
        up = layer.lora_B["default"].weight * layer.scaling["default"]
        factors[name] = Factors(down=layer.lora_A["default"].weight.detach(), up=up)
    return factors


def _shapes(model: Any) -> dict[str, torch.Size]:
    """Tied parameters appear once."""
    return {name: parameter.shape for name, parameter in model.named_parameters()}
