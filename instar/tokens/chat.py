"""A model's own chat template and tokenizer, used so that context is tokenized the way the template means."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from instar_protocol.errors import InstarError

Messages = list[dict[str, Any]]

# Two Unicode noncharacters. Rendering puts them inside each special token that a message merely spells,
# and encoding splits the text there, so that the spelling stays text.
_BREAK = "\ufdd0\ufdd1"

# For tokenizers that bring no response template: the tags that most open models use.
_COMMON_TAGS: dict[str, Any] = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
    "tool_calls": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
}


def visible(rendered: str) -> str:
    """Rendered text as people and agents should see it."""
    return rendered.replace(_BREAK, "")


class ChatFormat:
    def __init__(
        self, tokenizer: Any, stop_token_ids: Sequence[int] = (), context_limit: int | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_token_ids = sorted({*stop_token_ids, tokenizer.eos_token_id} - {None})
        self.context_limit = context_limit
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._specials = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    @classmethod
    def load(cls, model_name: str) -> "ChatFormat":
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig  # slow, and agents import us

        try:
            tokenizer = AutoTokenizer.from_pretrained(model_name)
            config = AutoConfig.from_pretrained(model_name).get_text_config()
        except (OSError, ValueError) as error:
            raise InstarError(
                f"cannot load the tokenizer of {model_name!r}: {' '.join(str(error).split())[:300]}"
            ) from error
        stops = getattr(config, "eos_token_id", None)
        with contextlib.suppress(OSError):  # not every model has a generation config
            stops = GenerationConfig.from_pretrained(model_name).eos_token_id or stops
        stops = [stops] if isinstance(stops, int) else stops or []
        return cls(tokenizer, stops, getattr(config, "max_position_embeddings", None))

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def escape(self, value: Any) -> Any:
        """Text or messages from outside, with the special tokens that they spell kept as text."""
        if isinstance(value, str):
            return self._specials.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def render(self, messages: Messages, tools: Messages | None) -> str:
        """The conversation up to where the assistant speaks."""
        if not self.has_template:
            raise InstarError("chat messages need a chat template, and this model's tokenizer has none")
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=True
        )

    def encode_start(self, text: str) -> list[int]:
        """Ids for the start of a sequence. BOS is the template's to write, or else the tokenizer's."""
        first, _, rest = text.partition(_BREAK)
        ids = self.tokenizer.encode(first, add_special_tokens=False)
        bos = self.tokenizer.bos_token_id
        if not self.has_template and ids[:1] != [bos] and self.tokenizer.encode("")[:1] == [bos]:
            ids.insert(0, bos)
        return ids + self.encode_more(rest)

    def encode_more(self, text: str) -> list[int]:
        """Ids for text in the middle of a sequence."""
        # Some tokenizers put a space before the first word. Behind a special token, there is no first word.
        anchor = self.tokenizer.eos_token or ""
        ids: list[int] = []
        for piece in filter(None, text.split(_BREAK)):
            anchored = self.tokenizer.encode(anchor + piece, add_special_tokens=False)[bool(anchor) :]
            swallowed = piece[0].isspace() and not self.decode(anchored)[:1].isspace()
            ids += self.tokenizer.encode(piece, add_special_tokens=False) if swallowed else anchored
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def parse_reply(self, reply: str, context: str, tools: Messages | None) -> dict[str, Any]:
        """An assistant message: clean `content`, and any `reasoning_content` and `tool_calls`."""
        template = getattr(self.tokenizer, "response_template", None)
        if template is None:
            fields = {name: tag for name, tag in _COMMON_TAGS.items() if name != "tool_calls" or tools}
            template = {"start_anchor": _BREAK, "fields": {**fields, "content": {"content": "text"}}}
            context = _BREAK + ("<think>" if context.rstrip().endswith("<think>") else "")
        try:
            message = self.tokenizer.parse_response(reply, template, prefix=context, tools=tools)
        except (ValueError, KeyError, TypeError):  # a policy that is still learning writes broken calls
            message = {"content": reply}
        return {
            "role": "assistant",
            **message,
            "content": self._specials.sub("", message.get("content") or ""),
        }
