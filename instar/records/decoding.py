"""Turns a run's data into text: token ids, prompts and users' values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from instar.records.run_files import TOKENIZER
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt

_ENCODER = msgspec.json.Encoder(enc_hook=np.ndarray.tolist)


class Decoder:
    """Decodes token ids with the tokenizer that a run has left in its folder. Special tokens are kept."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)

    def text(self, token_ids: Sequence[int]) -> str:
        """Returns the text of all the tokens together."""
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Returns the text of each token. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        try:
            return [stream.step(self._tokenizer, token) or "" for token in token_ids]
        except Exception:  # a tokenizer that rewrites what it has decoded raises no narrower kind
            return [self.text([token]) for token in token_ids]


def load_tokenizer(folder: Path) -> Tokenizer:
    """Returns the tokenizer in a run's folder. Raises InstarError if its file is missing or damaged."""
    path = folder / TOKENIZER
    if not path.exists():
        raise InstarError(f"{folder} has no {TOKENIZER}, which a run writes when it first publishes weights")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower kind
        raise InstarError(f"{path} is damaged ({error}). Copy the model's {TOKENIZER} in its place") from None


def prompt_line(prompt: Prompt) -> str:
    """Returns the text that stands for a prompt in a list: of a chat, that of the user's last message."""
    if isinstance(prompt.content, str):
        return prompt.content
    if not prompt.content:
        return ""
    from_user = [message for message in prompt.content if message.get("role") == "user"]
    last_message = from_user[-1] if from_user else prompt.content[-1]
    content = last_message.get("content")
    if isinstance(content, list):
        return " ".join(str(part.get("text") or f"[{part.get('type')}]") for part in content)
    return str(content or "")


def to_json(value: Any) -> bytes:
    """Encodes a user's value as JSON, with null for NaN and base64 for bytes."""
    try:
        return _ENCODER.encode(value)
    except TypeError:  # users' dicts may have keys that JSON cannot
        return _ENCODER.encode(_with_text_keys(value))


def to_text(value: Any) -> str | None:
    """Returns a string or None as it is, and any other value as JSON."""
    if isinstance(value, str | None):
        return value
    return to_json(value).decode()


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text_keys(item) for item in value]
    return value
