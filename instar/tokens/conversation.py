"""An `Env`'s conversation: one line of turns, kept both as text and as a token tree."""

import dataclasses
from collections.abc import Sequence

from instar.tokens.chat import ChatFormat, Gallery, visible
from instar.tokens.constraints import ToolRule, needs_grammar, reply_grammar, reply_shield
from instar.tokens.history import after_reply
from instar.tokens.images import images_in
from instar.tokens.messages import Message, Messages, Tools, as_messages
from instar.tokens.prefill import render_opening
from instar.tokens.raw_prompts import warn_if_rendered
from instar.tokens.replies import Parser, Reader, Reply
from instar.tokens.reply_syntax import reasoning_syntax
from instar.tokens.token_tree import Context, Exchange
from instar_protocol.messages import Constraint, Sampling, Tokens

_REPLY_MARK = "\ufdd2"  # a Unicode noncharacter, which stands in for a reply in rendered text


class Conversation:
    """Grows by a reply and an observation at a time, and tokenizes only the observations.

    Call `start`, and then in turn `add_reply` and either `add_text` or `add_messages`. The text is needed for the
    chat template, and the token tree for training. If the template rewrites an earlier turn, the two no longer
    agree, and the conversation goes on in a new segment.

    Attributes:
        context: What the model sees next. `start` first sets it.
        exchanges: The token tree's nodes, one for each reply so far.
        last_reply: The latest reply, parsed together with any prefill. `add_reply` first sets it.
    """

    def __init__(self, chat: ChatFormat, prompt: str | Messages, tools: Tools | None) -> None:
        self.context: Context
        self.exchanges: list[Exchange] = []
        self.last_reply: Reply
        self._chat = chat
        self._tools = tools
        self._tool_rule = ToolRule.offering(tools or [])
        self._gallery: Gallery = {}
        self._prompt: str | Messages = prompt
        self._is_raw = False  # whether the prompt goes to the model as it is
        self._messages: Messages = []  # up to the assistant's open turn
        self._rendered = ""  # those messages as the template writes them
        self._own_opening: str | None = None  # text that the agent put in their place, and the closed turns after it
        self._open_turn = ""  # what the assistant has said since, with string observations in between
        self._prefill = ""  # the start of that turn, if it was given as a message
        self._stop_text = ""  # the stop token that ended the last reply, until an observation follows
        self._parent: Exchange | None = None  # the exchange that the next context goes on from
        self.set_prompt(prompt)

    @property
    def text(self) -> str:
        """The current segment as text."""
        return visible(self._marked_text)

    @property
    def prefill(self) -> str:
        """The end of `text`, where that is the start of the next reply."""
        return visible(self._prefill) if self._open_turn == self._prefill else ""

    @property
    def _marked_text(self) -> str:
        """The same text with the invisible marks that `ChatFormat.encode` reads."""
        closed_turns = self._own_opening or self._rendered
        return closed_turns + self._open_turn + self._stop_text

    def set_prompt(self, prompt: str | Messages) -> None:
        """Renders the prompt, before `start`. With raw prompts or no chat template, a string is used as it is."""
        chat = self._chat
        self._prompt = prompt
        self._is_raw = isinstance(prompt, str) and (chat.raw_prompts or not chat.has_template)
        if isinstance(prompt, str) and self._is_raw:
            self._messages = chat.escape(as_messages(prompt))  # for the template to write later turns after
            self._rendered = prompt
        else:
            self._render(self._chat.escape(as_messages(prompt)))
            self._open_turn = self._prefill

    def start(self, opening: str | None = None) -> None:
        """Tokenizes the first context: the rendered prompt, or else the text `opening` as it is."""
        prompt_text = self.text
        if opening is None:
            opening = prompt_text
        if prompt_text in opening and not self._is_raw:
            warn_if_rendered(self._chat, self._prompt)

        if self._is_raw:
            self._own_opening = self._chat.bind(opening, [], self._gallery)
        elif opening != prompt_text:
            if prompt_text in opening:
                # The marked form keeps special tokens that the data merely spells as text.
                self._own_opening = opening.replace(prompt_text, self._marked_text)
            else:
                self._own_opening = self._chat.bind(opening, images_in(self._messages), self._gallery)
            self._open_turn = ""
            self._prefill = ""
        self._start_segment()

    def needs_grammar(self, constraint: Constraint | None) -> bool:
        """Returns False if the next reply is free for certain."""
        return needs_grammar(constraint, self._tool_rule)

    def grammar(self, constraint: Constraint | None) -> str:
        """Returns the next reply's grammar, for the constraint and any strict tools. Raises GrammarError."""
        return reply_grammar(self._chat, self.text, constraint, self._tool_rule, self.prefill)

    def add_reply(self, tokens: Tokens, sampling: Sampling, constraint: Constraint | None = None) -> Exchange:
        """Records a reply to the current context, and returns its node in the token tree.

        `constraint` is the one of which `sampling.grammar` was made.
        """
        text = self.text
        shield = reply_shield(self._chat, text, constraint, self._tool_rule, self.prefill) if sampling.grammar else None
        parser = Parser(self._chat, text, self._tools, self._tool_rule, shield=shield)
        reply = Reader(self._chat, parser).finish(tokens).reply
        if self.prefill:  # the message starts with its prefill
            parser = dataclasses.replace(parser, prompt=visible(self._rendered))
            whole = parser.parse(visible(self._prefill) + parser.shielded(reply.before_stop) + reply.stop_token)
            reply = dataclasses.replace(reply, pieces=whole.pieces, calls=whole.calls)
        exchange = Exchange(self.context, tokens, sampling)
        self.exchanges.append(exchange)
        self.last_reply = reply
        self._open_turn += reply.raw
        if reply.stop_token == self._chat.image_token:
            # No input may follow a placeholder that has no image, so the next context starts a new segment.
            self._parent = None
            self._stop_text = ""
        else:
            self._parent = exchange
            self._stop_text = reply.stop_token
        return exchange

    def add_text(self, text: str, images: Sequence[bytes] = ()) -> None:
        """Appends text as it is, right after the last reply. The text needs a placeholder for each image."""
        text = self._chat.bind(text, images, self._gallery)
        self._open_turn += self._stop_text + text
        self._stop_text = ""
        self._extend_segment(text)

    def add_messages(self, messages: Messages) -> None:
        """Closes the assistant's turn as the template does, and appends messages up to the assistant's next turn."""
        earlier_messages = self._messages
        earlier_text = self._rendered
        added = self._chat.escape(messages)
        reply = self._open_turn_as_reply()
        self._render([*earlier_messages, self._open_turn_as_message(reply), *added])

        new_text: str | None
        if self._own_opening is None:
            new_text = self._text_after_open_turn(earlier_text, reply)
        else:
            # The template cannot write the agent's own opening again, so take only what follows the reply.
            marked = [*earlier_messages, {"role": "assistant", "content": _REPLY_MARK}, *added]
            opening = render_opening(self._chat, marked, self._tools, self._gallery)
            _, _, closing = opening.rendered.partition(_REPLY_MARK)
            self._own_opening += self._open_turn + closing
            new_text = closing.removeprefix(self._stop_text)

        self._open_turn = self._prefill
        self._stop_text = ""
        if new_text is None:
            self._start_segment()
        else:
            self._extend_segment(new_text + self._prefill)

    def _render(self, messages: Messages) -> None:
        self._messages, self._rendered, self._prefill = render_opening(self._chat, messages, self._tools, self._gallery)

    def _open_turn_as_reply(self) -> Reply | None:
        """Returns the last reply with any prefill before it, or None if the open turn holds more than those."""
        reply = self.last_reply
        if self._open_turn != self._prefill + reply.raw:
            return None
        prefill = visible(self._prefill)
        return dataclasses.replace(reply, raw=prefill + reply.raw, before_stop=prefill + reply.before_stop)

    def _open_turn_as_message(self, reply: Reply | None) -> Message:
        if reply and reply.calls and self._own_opening is None:
            # Some templates write a tool's result only after a call that they wrote themselves.
            return self._chat.escape(reply.message())
        if reply and reasoning_syntax(self._chat).answer_open:
            # A template that marks the answer, as gpt-oss does with a channel, refuses that markup in a message.
            return self._chat.escape(reply.message())
        return {"role": "assistant", "content": self._open_turn}

    def _text_after_open_turn(self, earlier_text: str, reply: Reply | None) -> str | None:
        """Returns what the template has written after the sampled ids. `earlier_text` is its text up to the open turn.

        Returns None if the template rewrote history, for example to drop reasoning.
        """
        tokenized = earlier_text + self._open_turn + self._stop_text
        if self._rendered.startswith(tokenized):
            return self._rendered.removeprefix(tokenized)
        if reply and self._rendered.startswith(earlier_text):
            return after_reply(self._chat, self._rendered, len(earlier_text), reply, self._tools)
        return None

    def _start_segment(self) -> None:
        """Tokenizes the whole text as a new root of the token tree."""
        self.context = self._chat.encode(self._marked_text, self._gallery, raw=self._is_raw)

    def _extend_segment(self, new_text: str) -> None:
        """Tokenizes only the new text, if anything may follow the last reply."""
        if self._parent is None:
            self._start_segment()
        else:
            self.context = self._chat.encode(new_text, self._gallery, self._parent)
