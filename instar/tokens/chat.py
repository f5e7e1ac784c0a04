"""A model's own chat template and tokenizer, used so that context is tokenized the way the template means."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instar.tokens.images import images_in, open_image
from instar.tokens.template import Messages, Template
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.errors import InstarError
from instar_protocol.messages import Image

Gallery = dict[str, bytes]  # the image files that a rendered text refers to, by digest

# Unicode noncharacters. Rendering puts a break inside each special token that a message merely spells, and
# encoding splits the text there, so that the spelling stays text. It also follows each image's placeholder
# with that image's digest, so that equal texts mean equal inputs.
_BREAK = "\ufdd0\ufdd1"
_DIGEST = "\ufdd3([0-9a-f]{32})"
_MARKS = re.compile(f"{_BREAK}|{_DIGEST}")


def visible(rendered: str) -> str:
    """Rendered text as people and agents should see it."""
    return _MARKS.sub("", rendered)


def vocabulary_digest(tokenizer: Any) -> str:
    """Equal for two tokenizers just if each id means the same to both."""
    return hashlib.blake2b(json.dumps(sorted(tokenizer.get_vocab().items())).encode(), digest_size=16).hexdigest()


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatFormat:
    def __init__(
        self,
        processor: Any,
        stop_token_ids: Sequence[int] | int | None = None,
        context_limit: int | None = None,
        template_args: dict[str, Any] | None = None,
    ) -> None:
        """`processor` is a tokenizer, or the processor of a model that sees images."""
        tokenizer = self.tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self.context_limit = context_limit
        self.response_template = getattr(tokenizer, "response_template", None)
        fields = self.response_template["fields"] if self.response_template else None
        self.template = Template(tokenizer, fields, template_args or {})
        self.image_token: str | None = None if processor is tokenizer else processor.image_token
        self._processor = processor
        self._expand = functools.lru_cache(64)(self._image_ids)

        given = [stop_token_ids] if isinstance(stop_token_ids, int) else stop_token_ids or ()
        ends = sorted({*given, tokenizer.eos_token_id} - {None})
        self.turn_ends = [self.decode([token]) for token in ends]
        # No model takes a placeholder without its image, so a reply that samples one ends there.
        placeholders = [self.image_token] if self.image_token else []
        self.stop_token_ids = [*ends, *map(tokenizer.convert_tokens_to_ids, placeholders)]
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special_texts = [*specials, *self.turn_ends, *placeholders]
        self.specials = any_of(self.special_texts)

    @classmethod
    def load(
        cls,
        name: str,
        template_args: dict[str, Any] | None = None,
        response_template: str | None = None,
        processor_args: dict[str, Any] | None = None,
    ) -> "ChatFormat":
        from transformers import GenerationConfig  # slow, and agents import us

        from instar.models.loading import load_config, load_processor

        processor, config = load_processor(name, processor_args), load_config(name).get_text_config()
        stops = getattr(config, "eos_token_id", None)
        with contextlib.suppress(OSError):  # not every model has a generation config
            stops = GenerationConfig.from_pretrained(name).eos_token_id or stops
        if response_template:
            tokenizer = getattr(processor, "tokenizer", processor)
            try:
                tokenizer.response_template = json.loads(Path(response_template).read_bytes())
                tokenizer.get_response_parser(prefix="")
            except (OSError, ValueError, AttributeError) as error:
                raise InstarError(f"model.response_template: {response_template} is of no use: {error}") from None
        return cls(processor, stops, getattr(config, "max_position_embeddings", None), template_args)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def escape(self, value: Any) -> Any:
        """Text or messages from outside, with the special tokens that they spell kept as text."""
        if isinstance(value, str):
            return self.specials.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def render(
        self, messages: Messages, tools: Messages | None, gallery: Gallery, opened: bool = True, /, **arguments: Any
    ) -> str:
        """Escaped messages, up to where the assistant speaks. Their images go into the gallery."""
        images = images_in(messages)
        self._require_vision(images)
        return self.bind(self.template.render(messages, self.escape(tools), opened, **arguments), images, gallery)

    def bind(self, text: str, images: Sequence[bytes], gallery: Gallery) -> str:
        """Gives each of the text's free placeholders the next image."""
        self._require_vision(images)
        if not self.image_token:
            return text
        first, *pieces = re.split(f"{re.escape(self.image_token)}(?!\ufdd3)", text)
        if len(pieces) != len(images):
            raise InstarError(f"a text has {len(pieces)} {self.image_token} placeholders for {len(images)} images")
        digests = [hashlib.blake2b(image, digest_size=16).hexdigest() for image in images]
        gallery.update(zip(digests, images, strict=True))
        return first + "".join(f"{self.image_token}\ufdd3{d}{p}" for d, p in zip(digests, pieces, strict=True))

    def encode(self, text: str, gallery: Gallery, parent: Exchange | None = None) -> Context:
        """The text as a sequence's start, or as what follows an exchange."""
        first, *rest = re.split(re.escape(self.image_token) + _DIGEST, text) if self.image_token else [text]
        ids, images = self.encode_more(first) if parent else self._encode_start(first), []
        for digest, piece in zip(rest[::2], rest[1::2], strict=True):
            start, expanded = len(ids) + (parent.end if parent else 0), self._expand(gallery[digest])
            images.append(Image(gallery[digest], start, start + len(expanded)))
            ids += expanded + self.encode_more(piece)
        return Context(ids, parent, images)

    def encode_more(self, text: str) -> list[int]:
        """Ids for text in the middle of a sequence."""
        # Some tokenizers put a space before the first word. Behind a special token, there is no first word.
        anchor = self.tokenizer.eos_token or ""
        ids: list[int] = []
        for piece in filter(None, text.split(_BREAK)):
            anchored = self.tokenizer.encode(anchor + piece, add_special_tokens=False)[bool(anchor) :]
            swallowed = piece[0].isspace() and not self.decode_more(anchored)[:1].isspace()
            ids += self.tokenizer.encode(piece, add_special_tokens=False) if swallowed else anchored
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def decode_more(self, ids: Sequence[int]) -> str:
        """Text for ids in the middle of a sequence, where no tokenizer drops a leading space."""
        anchor = self.stop_token_ids[:1]
        return self.decode([*anchor, *ids])[len(self.turn_ends[0]) if anchor else 0 :]

    def _encode_start(self, text: str) -> list[int]:
        """BOS is the template's to write, or else the tokenizer's."""
        first, _, rest = text.partition(_BREAK)
        ids = self.tokenizer.encode(first, add_special_tokens=False)
        bos = self.tokenizer.bos_token_id
        if not self.has_template and ids[:1] != [bos] and self.tokenizer.encode("")[:1] == [bos]:
            ids.insert(0, bos)
        return ids + self.encode_more(rest)

    def _image_ids(self, data: bytes) -> list[int]:
        inputs = self._processor(text=[self.image_token], images=[[open_image(data)]], add_special_tokens=False)
        return [int(token) for token in inputs["input_ids"][0]]

    def _require_vision(self, images: Sequence[bytes]) -> None:
        if images and not self.image_token:
            raise InstarError("there is an image, and this model takes none")
