"""One line of turns, kept both as text for the chat template and as the exchanges of a ledger."""

from collections.abc import Sequence
from typing import Any

from instar.tokens.chat import ChatFormat, Gallery, visible
from instar.tokens.history import after_reply
from instar.tokens.images import images_in
from instar.tokens.replies import Parser, Reader, Reply
from instar.tokens.template import Messages
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.messages import Tokens

_MARK = "\ufdd2"  # a noncharacter, which stands in for a reply


class Conversation:
    def __init__(self, chat: ChatFormat, prompt: str | Messages, tools: Messages | None) -> None:
        self.context: Context  # what the model sees next, from `start` on
        self.exchanges: list[Exchange] = []
        self._chat = chat
        self._tools = tools
        self._gallery: Gallery = {}
        self._messages: Messages = []  # up to the assistant's open turn
        self._rendered = ""  # those messages as the template writes them
        self._opening: str | None = None  # text that the agent put in their place
        self._open_turn = ""  # what the assistant has said since, with raw observations in between
        self._reply: Reply  # its last
        self._stop_text = ""  # the stop token that ended that
        self._parent: Exchange | None = None
        self.set_prompt(prompt)

    @property
    def text(self) -> str:
        """The open segment as text."""
        return visible(self._marked_text)

    @property
    def _marked_text(self) -> str:
        return (self._opening or self._rendered) + self._open_turn + self._stop_text

    def set_prompt(self, prompt: str | Messages) -> None:
        if isinstance(prompt, str) and not self._chat.has_template:
            self._rendered = prompt
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            self._messages = self._chat.escape(messages)
            self._rendered = self._chat.render(self._messages, self._tools, self._gallery)

    def start(self, opening: str | None = None) -> None:
        """Tokenizes the prompt, or `opening` as it is in its place."""
        if opening is not None and self.text in opening:  # keeps the data's spellings as text
            self._opening = None if opening == self.text else opening.replace(self.text, self._rendered)
        elif opening is not None:
            self._opening = self._chat.bind(opening, images_in(self._messages), self._gallery)
        self._go_on(None)

    def add_reply(self, tokens: Tokens, temperature: float) -> tuple[Exchange, str, dict[str, Any]]:
        """Returns the exchange, its text with special tokens kept, and its parsed message."""
        reply, _ = Reader(self._chat, Parser(self._chat, self.text, self._tools)).finish(tokens)
        exchange = Exchange(self.context, tokens, temperature)
        self.exchanges.append(exchange)
        self._reply = reply
        self._open_turn += reply.raw
        # No input may follow a placeholder that has no image.
        dead_end = reply.stop_token == self._chat.image_token
        self._parent, self._stop_text = (None, "") if dead_end else (exchange, reply.stop_token)
        return exchange, reply.raw + reply.stop_token, reply.message()

    def add_text(self, text: str, images: Sequence[bytes] = ()) -> None:
        text = self._chat.bind(text, images, self._gallery)
        self._open_turn, self._stop_text = self._open_turn + self._stop_text + text, ""
        self._go_on(text)

    def add_messages(self, messages: Messages) -> None:
        """Closes the assistant's turn as the template does, and adds messages up to its next turn."""
        chat, earlier, before, added = self._chat, self._messages, self._rendered, self._chat.escape(messages)
        alone = self._open_turn == self._reply.raw
        # Some templates write a tool's result only after a call that they wrote themselves.
        structured = alone and self._reply.calls and self._opening is None
        said = chat.escape(self._reply.message()) if structured else {"role": "assistant", "content": self._open_turn}
        self._messages = [*earlier, said, *added]
        self._rendered = chat.render(self._messages, self._tools, self._gallery)

        new: str | None = None  # stays None if the template rewrote history, for example to drop reasoning
        if self._opening is not None:
            # The template cannot write the agent's own opening again, so take only what follows the reply.
            marked = [*earlier, {"role": "assistant", "content": _MARK}, *added]
            closing = chat.render(marked, self._tools, self._gallery).partition(_MARK)[2]
            self._opening += self._open_turn + closing
            new = closing.removeprefix(self._stop_text)
        elif self._rendered.startswith(before + self._open_turn + self._stop_text):
            new = self._rendered[len(before + self._open_turn + self._stop_text) :]
        elif alone and self._rendered.startswith(before):
            new = after_reply(chat, self._rendered, len(before), self._reply, self._tools)
        self._open_turn = self._stop_text = ""
        self._go_on(new)

    def _go_on(self, new: str | None) -> None:
        if new is None or self._parent is None:
            self.context = self._chat.encode(self._marked_text, self._gallery)
        else:
            self.context = self._chat.encode(new, self._gallery, self._parent)
