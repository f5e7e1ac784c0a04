"""A run's data as text: token ids, with the tokenizer that it has left in its folder, and users' values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from instar.records.run_files import TOKENIZER
from instar_protocol.errors import InstarError

_ENCODER = msgspec.json.Encoder(enc_hook=np.ndarray.tolist)


class Decoder:
    """Special tokens are kept."""

    def __init__(self, folder: Path) -> None:
        if not (folder / TOKENIZER).exists():
            raise InstarError(f"{folder} has no {TOKENIZER}, which a run writes when it first publishes weights")
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))

    def text(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """One for each token. A character that spans several goes to the last."""
        stream = DecodeStream(skip_special_tokens=False)
        try:
            return [stream.step(self._tokenizer, token) or "" for token in token_ids]
        except Exception:  # a tokenizer that rewrites what it has decoded raises no narrower kind
            return [self.text([token]) for token in token_ids]


def to_json(value: Any) -> bytes:
    """With null for NaN, and bytes as base64."""
    try:
        return _ENCODER.encode(value)
    except TypeError:  # users' maps may have keys that JSON cannot
        return _ENCODER.encode(_with_text_keys(value))


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [*map(_with_text_keys, value)] if isinstance(value, list) else value
