"""One line of turns, kept both as text for the chat template and as ids in a ledger."""

from typing import Any

from instar.tokens.chat import ChatFormat, Messages, visible
from instar.tokens.ledger import Ledger
from instar_protocol.messages import Tokens, Turn

_MARK = "\ufdd2"  # a noncharacter, which stands in for a reply


class Conversation:
    def __init__(self, chat: ChatFormat, prompt: str | Messages, tools: Messages | None) -> None:
        self.ledger = Ledger()
        self._chat = chat
        self._tools = tools
        self._messages: Messages = []  # up to the assistant's open turn
        self._rendered = ""  # those messages as the template writes them
        self._opening: str | None = None  # text that the agent put in their place
        self._open_turn = ""  # what the assistant has said since, with raw observations in between
        self._stop_text = ""  # the stop token that ended its last reply
        self.set_prompt(prompt)

    @property
    def text(self) -> str:
        """The open segment as text."""
        return visible(self._opening or self._rendered) + self._open_turn + self._stop_text

    def set_prompt(self, prompt: str | Messages) -> None:
        if isinstance(prompt, str) and not self._chat.has_template:
            self._rendered = prompt
        else:
            self._messages = self._chat.escape(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            )
            self._rendered = self._chat.render(self._messages, self._tools)

    def start(self, opening: str | None = None) -> None:
        """Tokenizes the prompt, or `opening` as it is in its place."""
        if opening is not None and opening != self.text:
            self._opening = opening.replace(self.text, self._rendered)  # keeps the data's spellings as text
        self.ledger.open_segment(
            self._chat.encode_start(self._rendered if self._opening is None else self._opening)
        )

    def add_reply(self, reply: Tokens, temperature: float) -> tuple[Turn, str, dict[str, Any]]:
        """Returns the turn, its text with special tokens kept, and its parsed message."""
        context = self.text
        ids = reply.token_ids
        body = ids[:-1] if reply.finish == "stop_token" else ids
        # Some tokenizers drop a first token's leading space, so decode behind the context's last token.
        anchor = self.ledger.context[-1:]
        skip = len(self._chat.decode(anchor))
        said = self._chat.decode(anchor + body)[skip:]
        self._open_turn += self._stop_text + said
        self._stop_text = self._chat.decode(ids[len(body) :])
        turn = self.ledger.add_reply(reply, temperature)
        return (
            turn,
            said + self._stop_text,
            self._chat.parse_reply(said + self._stop_text, context, self._tools),
        )

    def add_text(self, text: str) -> None:
        self._open_turn += self._stop_text + text
        self._stop_text = ""
        self.ledger.add_context(self._chat.encode_more(text))

    def add_messages(self, messages: Messages) -> None:
        """Closes the assistant's turn as the template does, and adds messages up to its next turn."""
        earlier, added = self._messages, self._chat.escape(messages)
        so_far = self._rendered + self._open_turn
        self._messages = [*earlier, {"role": "assistant", "content": self._open_turn}, *added]
        self._rendered = self._chat.render(self._messages, self._tools)
        if self._opening is not None:
            # The template cannot write the agent's own opening again, so take only what follows the reply.
            marked = self._chat.render(
                [*earlier, {"role": "assistant", "content": _MARK}, *added], self._tools
            )
            new = marked.partition(_MARK)[2]
            self._opening += self._open_turn + new
            self.ledger.add_context(self._chat.encode_more(new.removeprefix(self._stop_text)))
        elif self._rendered.startswith(so_far):
            self.ledger.add_context(
                self._chat.encode_more(self._rendered[len(so_far) :].removeprefix(self._stop_text))
            )
        else:  # the template rewrote history, for example to drop earlier reasoning
            self.ledger.open_segment(self._chat.encode_start(self._rendered))
        self._open_turn = self._stop_text = ""
