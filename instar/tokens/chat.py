"""A model's own chat template and tokenizer, used so that context is tokenized the way the template means.

Text goes through three steps: `escape` the messages, `render` them, and `encode` the result. Rendered text carries
two kinds of invisible mark, so that equal texts mean equal inputs:

- A break stands inside each special token that a message merely spells. Encoding splits the text there, so the
  spelling stays text.
- A digest of the image follows each image's placeholder.
"""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instar.tokens.given_template import use_chat_template
from instar.tokens.images import images_in, open_image
from instar.tokens.messages import Messages, Tools
from instar.tokens.template import Template
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.errors import InstarError
from instar_protocol.messages import Image

Gallery = dict[str, bytes]  # the image files that a rendered text refers to, by digest

# The marks are Unicode noncharacters, which no real text holds.
_BREAK = "\ufdd0\ufdd1"
_DIGEST_START = "\ufdd3"
_DIGEST_BYTES = 16
_DIGEST_PATTERN = f"{_DIGEST_START}([0-9a-f]{{{2 * _DIGEST_BYTES}}})"
_MARKS = re.compile(f"{_BREAK}|{_DIGEST_PATTERN}")

_MATCHES_NOTHING = "(?!)"
_CACHED_IMAGES = 64


def visible(rendered: str) -> str:
    """Returns rendered text without its marks, as people and agents should see it."""
    return _MARKS.sub("", rendered)


def vocabulary_digest(tokenizer: Any) -> str:
    """Returns a digest that is equal for two tokenizers just if each id means the same to both."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    return _digest(json.dumps(vocabulary).encode())


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    pattern = "|".join(re.escape(text) for text in longest_first)
    return re.compile(pattern or _MATCHES_NOTHING)


class ChatFormat:
    """Turns one model's messages into text, its text into ids, and its ids back into text.

    Attributes:
        tokenizer: The Transformers tokenizer.
        template: The chat template.
        response_template: Transformers' description of how to parse a reply, if the tokenizer has one.
        context_limit: The most tokens that the model takes, if its config says.
        raw_prompts: Whether a string prompt goes to the model as it is, and not through the template.
        image_token: The placeholder for an image, or None if the model takes no images.
        stop_token_ids: The ids that end a reply: those of `turn_ends`, and then the image placeholder's.
        turn_ends: The texts of the tokens with which the model ends its turn.
        special_texts: The texts of all special tokens.
        specials: A pattern that matches any of `special_texts`.
    """

    def __init__(
        self,
        processor: Any,
        stop_token_ids: Sequence[int] | int | None = None,
        context_limit: int | None = None,
        template_args: dict[str, Any] | None = None,
        raw_prompts: bool = False,
    ) -> None:
        """`processor` is a tokenizer, or the processor of a model that sees images."""
        tokenizer = _tokenizer_of(processor)
        if processor.chat_template:
            tokenizer.chat_template = processor.chat_template
        self.tokenizer = tokenizer
        self.context_limit = context_limit
        self.raw_prompts = raw_prompts
        self.response_template = getattr(tokenizer, "response_template", None)
        reply_fields = self.response_template["fields"] if self.response_template else None
        self.template = Template(tokenizer, reply_fields, template_args or {})
        self.image_token: str | None = None if processor is tokenizer else processor.image_token
        self._processor = processor
        self._cached_image_ids = functools.lru_cache(_CACHED_IMAGES)(self._image_ids)

        if isinstance(stop_token_ids, int):
            stop_token_ids = [stop_token_ids]
        turn_end_ids = {*(stop_token_ids or ()), tokenizer.eos_token_id} - {None}
        self.stop_token_ids: list[int] = sorted(turn_end_ids)
        self.turn_ends = [self.decode([token]) for token in self.stop_token_ids]
        self.special_texts = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special_texts += self.turn_ends
        if self.image_token:
            # No model takes a placeholder without its image, so a reply that samples one ends there.
            self.stop_token_ids.append(tokenizer.convert_tokens_to_ids(self.image_token))
            self.special_texts.append(self.image_token)
        self.specials = any_of(self.special_texts)

    @classmethod
    def load(
        cls,
        name: str,
        template_args: dict[str, Any] | None = None,
        response_template: str | None = None,
        processor_args: dict[str, Any] | None = None,
        raw_prompts: bool = False,
        chat_template: str | None = None,
    ) -> "ChatFormat":
        """Loads the format of the model `name`. The settings are those of the config's [model] and [data]."""
        # This import is slow, and every agent file imports this module.
        from instar.models.settings import load_config, load_generation_config, load_processor, longest_sequence

        processor = load_processor(name, processor_args)
        config = load_config(name).get_text_config()
        stop_token_ids = getattr(config, "eos_token_id", None)
        if generation_config := load_generation_config(name):
            stop_token_ids = generation_config.eos_token_id or stop_token_ids
        if chat_template:
            stop_token_ids = use_chat_template(processor, chat_template, stop_token_ids)
        if response_template:
            _set_response_template(_tokenizer_of(processor), response_template)
        context_limit = longest_sequence(config) or getattr(config, "max_position_embeddings", None)
        return cls(processor, stop_token_ids, context_limit, template_args, raw_prompts)

    @property
    def has_template(self) -> bool:
        """Whether the tokenizer has a chat template. A base model's may not."""
        return bool(self.tokenizer.chat_template)

    def escape(self, value: Any) -> Any:
        """Returns text or messages from outside, marked so that the special tokens that they spell stay text."""
        if isinstance(value, str):
            return self.specials.sub(_with_break, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def render(
        self, messages: Messages, tools: Tools | None, gallery: Gallery, opened: bool = True, /, **arguments: Any
    ) -> str:
        """Returns escaped messages as marked text, and adds their images to the gallery.

        If `opened`, the text ends with the start of the assistant's next turn. `arguments` go to the template.
        """
        images = images_in(messages)
        self._require_vision(images)
        text = self.template.render(messages, self.escape(tools), opened, **arguments)
        return self.bind(text, images, gallery)

    def bind(self, text: str, images: Sequence[bytes], gallery: Gallery) -> str:
        """Marks each free placeholder in the text with the next image's digest, and adds the images to the gallery."""
        self._require_vision(images)
        if not self.image_token:
            return text
        free_placeholder = f"{re.escape(self.image_token)}(?!{_DIGEST_START})"
        bound, *texts_after = re.split(free_placeholder, text)
        if len(texts_after) != len(images):
            raise InstarError(f"a text has {len(texts_after)} {self.image_token} placeholders for {len(images)} images")
        for image, text_after in zip(images, texts_after, strict=True):
            digest = _digest(image)
            gallery[digest] = image
            bound += self.image_token + _DIGEST_START + digest + text_after
        return bound

    def encode(self, text: str, gallery: Gallery, parent: Exchange | None = None, *, raw: bool = False) -> Context:
        """Tokenizes marked text as what follows `parent`, or without a parent as the start of a sequence.

        `raw` says that the chat template did not write the text's start.
        """
        pieces = [text]  # with images: text, digest, text, digest, ..., text
        if self.image_token:
            pieces = re.split(re.escape(self.image_token) + _DIGEST_PATTERN, text)
        digests = pieces[1::2]
        texts_after = pieces[2::2]

        offset = parent.end if parent else 0
        ids = self.encode_more(pieces[0]) if parent else self._encode_start(pieces[0], raw)
        images = []
        for digest, text_after in zip(digests, texts_after, strict=True):
            image_ids = self._cached_image_ids(gallery[digest])
            start = offset + len(ids)
            images.append(Image(gallery[digest], start, start + len(image_ids)))
            ids += image_ids
            ids += self.encode_more(text_after)
        return Context(ids, parent, images)

    def encode_more(self, text: str) -> list[int]:
        """Returns the ids for text in the middle of a sequence."""
        ids: list[int] = []
        for piece in text.split(_BREAK):
            if piece:
                ids += self._encode_piece(piece)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the exact text of the ids, with special tokens kept."""
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def decode_more(self, ids: Sequence[int]) -> str:
        """Returns the text for ids in the middle of a sequence."""
        if not self.stop_token_ids:
            return self.decode(ids)
        # Some tokenizers drop a space at the start of a text. None does so after a special token.
        anchored = self.decode([self.stop_token_ids[0], *ids])
        return anchored[len(self.turn_ends[0]) :]

    def _encode_piece(self, piece: str) -> list[int]:
        """Returns the ids for text that holds no break, in the middle of a sequence."""
        # Some tokenizers put a space before the first word. After a special token, there is no first word.
        anchor = self.tokenizer.eos_token or ""
        ids = self.tokenizer.encode(anchor + piece, add_special_tokens=False)
        if anchor:
            ids = ids[1:]
        anchor_swallowed_space = piece[0].isspace() and not self.decode_more(ids)[:1].isspace()
        if anchor_swallowed_space:
            return self.tokenizer.encode(piece, add_special_tokens=False)
        return ids

    def _encode_start(self, text: str, raw: bool) -> list[int]:
        """Returns the ids for text at the start of a sequence."""
        first, _, rest = text.partition(_BREAK)
        ids = self.tokenizer.encode(first, add_special_tokens=False)
        # A chat template writes BOS itself. Without a template, BOS is added if the tokenizer would add it.
        bos = self.tokenizer.bos_token_id
        from_template = self.has_template and not raw
        if not from_template and ids[:1] != [bos] and self.tokenizer.encode("")[:1] == [bos]:
            ids.insert(0, bos)
        return ids + self.encode_more(rest)

    def _image_ids(self, data: bytes) -> list[int]:
        """Returns the ids that the processor writes in place of an image file."""
        inputs = self._processor(text=[self.image_token], images=[[open_image(data)]], add_special_tokens=False)
        return [int(token) for token in inputs["input_ids"][0]]

    def _require_vision(self, images: Sequence[bytes]) -> None:
        if images and not self.image_token:
            raise InstarError("there is an image, and this model takes none")


def _tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def _set_response_template(tokenizer: Any, path: str) -> None:
    try:
        tokenizer.response_template = json.loads(Path(path).read_bytes())
        tokenizer.get_response_parser(prefix="")  # so that a bad template fails now, and not at the first reply
    except (OSError, ValueError, AttributeError) as error:
        raise InstarError(f"model.response_template: {path} is of no use: {error}") from None


def _with_break(special: re.Match[str]) -> str:
    spelling = special.group()
    return spelling[0] + _BREAK + spelling[1:]


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).hexdigest()
