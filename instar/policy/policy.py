"""The model that a run trains."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from instar.batch import Batch
from instar.models import attention_windows, choose_device, choose_dtype, load_model
from instar.policy.logprobs import chosen_logprobs, output_head
from instar.policy.packing import Layout, Part, pack
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.policy")


class Policy:
    """Weights stay in float32, where small updates are not rounded away; `dtype` is what it computes in."""

    def __init__(self, model: Any, tokenizer: Any, dtype: str = "auto") -> None:
        self.model = model.float().eval()
        self.tokenizer = tokenizer
        self.device: torch.device = model.device
        self.dtype = choose_dtype(dtype, self.device)
        self._windows = attention_windows(model) if model.config._attn_implementation == "sdpa" else None
        self._head = output_head(model)
        self._vocabulary = self._check_head()
        log.info("%s trains on %s", type(model).__name__, "prefix trees" if self._windows else "padded rows")

    @classmethod
    def load(cls, name: str, *, dtype: str = "auto", device: str = "auto") -> "Policy":
        """`name` is a hub id or a folder."""
        model = load_model(name, torch.float32, choose_device(device))
        return cls(model, AutoTokenizer.from_pretrained(name), dtype)

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.model.parameters()

    def pack(
        self, batch: Batch, keep: torch.Tensor | None = None, *, max_tokens: int = 4096
    ) -> Iterator[Part]:
        """Cuts the batch into parts of at most `max_tokens` inputs.

        Episodes for which `keep` is false are not forwarded, but still count in a part's `batch_tokens`.
        """
        flags = [True] * len(batch.episodes) if keep is None else keep.tolist()
        if len(flags) != len(batch.episodes):
            raise InstarError(f"keep has {len(flags)} entries for {len(batch.episodes)} episodes")
        return pack(batch, flags, max_tokens, self._windows is not None, self.device)

    def logprobs(self, part: Part) -> torch.Tensor:
        """The log-prob of each of the part's trained tokens, at the temperature that it was sampled at."""
        layout = part.layout
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden = self.model.base_model(
                input_ids=layout.input_ids,
                position_ids=layout.position_ids,
                attention_mask=self._mask(layout),
                use_cache=False,
            ).last_hidden_state.flatten(0, 1)
            return chosen_logprobs(
                self._head, self._vocabulary, hidden, layout.predictors, part.token_ids, part.temperatures
            )

    def save(self, folder: str | Path) -> None:
        """Writes a Hugging Face model folder, which appears whole or not at all."""
        folder = Path(folder)
        if folder.exists():
            raise InstarError(f"cannot save the model: {folder} already exists")
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        self.model.save_pretrained(partial)
        self.tokenizer.save_pretrained(partial)
        partial.rename(folder)

    def _mask(self, layout: Layout) -> torch.Tensor | dict[str, torch.Tensor] | None:
        if layout.subtree_ends is None or self._windows is None:
            return None
        nodes, positions = torch.arange(len(layout.subtree_ends), device=self.device), layout.position_ids[0]
        ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] < layout.subtree_ends)
        masks = {}
        for kind, window in self._windows.items():
            seen = ancestors if window is None else ancestors & (positions > positions[:, None] - window)
            # Given a boolean mask, each layer would make and keep a float copy of its own.
            masks[kind] = torch.where(seen, 0.0, -torch.inf).to(self.dtype)[None, None]
        return masks if len(masks) > 1 else masks.popitem()[1]

    @torch.no_grad()
    def _check_head(self) -> int:
        """We apply the head ourselves, so make sure that it is all that the model does. Returns its width."""
        ids = torch.arange(4, device=self.device)[None]
        expected = self.model(input_ids=ids, use_cache=False).logits
        ours = self._head(self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state)
        if ours.shape != expected.shape or not torch.allclose(ours, expected, atol=1e-4, rtol=1e-4):
            raise InstarError(
                f"{type(self.model).__name__} transforms its logits in a way that Instar does not know"
            )
        return expected.shape[-1]
