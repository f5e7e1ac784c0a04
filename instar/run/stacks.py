"""Collects the stack of each rank's training loop. It goes through files, since a hung rank joins no collective."""

import contextlib
import secrets
import shutil
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

from instar.records.run_files import replace_file

_REQUEST = "request"  # a file that holds the request's id
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.1
_SHOWN_FRAMES = 12  # the innermost
_NO_ANSWER = "  (no answer)\n"


class StackExchange:
    """Rank 0 calls `collect`, and the other ranks poll `answer`, each from another thread than `loop_thread`."""

    def __init__(self, folder: Path, loop_thread: int, rank: int, ranks: int) -> None:
        self._folder = folder
        self._loop_thread = loop_thread
        self._rank = rank
        self._ranks = ranks
        self._answered = ""

    def collect(self) -> str:
        """Returns each distinct stack once, under the ranks that are there."""
        stacks = dict.fromkeys(range(self._ranks), _NO_ANSWER)
        stacks[0] = self._own_stack()
        if self._ranks > 1:
            with contextlib.suppress(OSError):  # as on a full disk
                stacks |= self._ask_other_ranks()
        ranks_by_stack = defaultdict(list)
        for rank, stack in stacks.items():
            ranks_by_stack[stack].append(str(rank))
        return "".join(f"Rank {', '.join(ranks)}:\n{stack}" for stack, ranks in ranks_by_stack.items()).rstrip()

    def answer(self) -> None:
        """Writes this rank's stack, if rank 0 has asked for it."""
        with contextlib.suppress(OSError):  # mostly, there is no request
            request = (self._folder / _REQUEST).read_text()
            if request != self._answered:
                replace_file(self._folder / f"{request}-{self._rank}", self._own_stack())
                self._answered = request

    def _ask_other_ranks(self) -> dict[int, str]:
        request = secrets.token_hex(4)
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._folder / _REQUEST, request)
        answers = {rank: self._folder / f"{request}-{rank}" for rank in range(1, self._ranks)}
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline and not all(path.exists() for path in answers.values()):
            time.sleep(_POLL_SECONDS)
        stacks = {rank: path.read_text() for rank, path in answers.items() if path.exists()}
        shutil.rmtree(self._folder, ignore_errors=True)
        return stacks

    def _own_stack(self) -> str:
        frame = sys._current_frames().get(self._loop_thread)
        return "".join(traceback.format_stack(frame, _SHOWN_FRAMES)) if frame else _NO_ANSWER
