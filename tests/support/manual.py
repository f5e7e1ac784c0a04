"""Reads the manual's pages: their code blocks, the files that those stand for, and their `instar` commands."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import typer

from instar_services.cli.app import app

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
CLI = typer.main.get_command(app)

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_COMMENT = re.compile(r"# (\w+\.(?:py|toml))\b")
_DATA_FILE = re.compile(r"`(\w+\.jsonl)`")
_SHELL_OPERATORS = ("&&", "&", ">", "|")


@dataclass(frozen=True)
class Block:
    """A fenced code block."""

    language: str
    code: str
    file_name: str | None  # under which a reader saves it


def blocks(page):
    """Returns the page's blocks. A first comment names a block's file; for JSON Lines, the text before it does."""
    text = page.read_text()
    found = []
    for fence in _FENCE.finditer(text):
        language, code = fence.groups()
        if language == "jsonl":
            file_name = _DATA_FILE.findall(text[: fence.start()])[-1]
        else:
            comment = _FILE_COMMENT.match(code)
            file_name = comment[1] if comment else None
        found.append(Block(language, code, file_name))
    return found


def prose(page):
    """Returns the page without its code blocks."""
    return _FENCE.sub("", page.read_text())


def commands(block):
    """Returns the words of each simple command in a shell block."""
    found = []
    for line in block.code.splitlines():
        found.append([])
        for word in shlex.split(line, comments=True):
            if word in _SHELL_OPERATORS:
                found.append([])
            else:
                found[-1].append(word)
    return [words for words in found if words]


def parse(words):
    """Returns the parameters of an `instar` command line, or raises the error that its user would get."""
    _, name, *arguments = words
    return CLI.commands[name].make_context(name, arguments).params
