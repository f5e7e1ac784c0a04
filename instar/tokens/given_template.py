"""Gives a model the chat template of a file or of another model, as `model.chat_template` asks."""

import json
import logging
from pathlib import Path
from typing import Any

from instar.tokens.template import Template
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.tokens")

_QUESTION = {"role": "user", "content": "probe 0"}
_ANSWER = {"role": "assistant", "content": "probe 1"}


def use_chat_template(processor: Any, source: str, stop_token_ids: list[int] | int | None) -> list[int]:
    """Replaces the template of a tokenizer or a processor. `source` is a file, a model's folder or a hub id.

    Returns the model's `stop_token_ids`, and the token with which the template ends a reply. A base model lacks that.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    try:
        if Path(source).is_file():
            tokenizer.chat_template = _read_template(Path(source))
        else:
            _borrow_templates(source, tokenizer)
        processor.chat_template = tokenizer.chat_template
        ending = _turn_ending(Template(tokenizer, None, {}))
    except InstarError as error:
        raise InstarError(f"model.chat_template: {source} is of no use: {error}") from None

    own_ids = [stop_token_ids] if isinstance(stop_token_ids, int) else list(stop_token_ids or ())
    first_ids = tokenizer.encode(ending, add_special_tokens=False)[:1]
    if first_ids and first_ids[0] in tokenizer.added_tokens_decoder:
        return list(dict.fromkeys(own_ids + first_ids))
    log.warning(
        "model.chat_template ends the assistant's turn with %.40r, which is no token of this model. "
        "To end replies there, set rollout.stop",
        ending,
    )
    return own_ids


def _read_template(path: Path) -> Any:
    """Returns the template in a Jinja file, or in a JSON file such as tokenizer_config.json."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        if isinstance(template, list):  # several, each with a name
            template = {entry["name"]: entry["template"] for entry in template}
    except (OSError, ValueError) as error:
        raise InstarError(str(error)) from None
    except (KeyError, TypeError):
        template = None
    if not template:
        raise InstarError("it holds no template")
    return template


def _borrow_templates(name: str, tokenizer: Any) -> None:
    """Copies a model's chat template, and its description of the replies that go with that template."""
    from instar.models.settings import load_tokenizer  # slow, and every agent file imports this module

    lender = load_tokenizer(name)
    if not lender.chat_template:
        raise InstarError("its tokenizer has no chat template")
    tokenizer.chat_template = lender.chat_template
    tokenizer.response_template = getattr(lender, "response_template", None)


def _turn_ending(template: Template) -> str:
    """Returns what the template writes after a reply. Raises InstarError if it cannot write a conversation."""
    opened = False
    last = template.render([_QUESTION, _ANSWER], None, opened)
    if _QUESTION["content"] not in last or _ANSWER["content"] not in last:
        raise InstarError("it does not write the messages")
    ending = last.partition(_ANSWER["content"])[2].strip()
    if ending:
        return ending
    # In this template, the next message's opening is what ends a turn.
    followed = template.render([_QUESTION, _ANSWER, _QUESTION])
    after_answer = followed.partition(_ANSWER["content"])[2]
    return after_answer.partition(_QUESTION["content"])[0].strip()
