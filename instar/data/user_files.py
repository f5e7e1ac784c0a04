"""Loads users' Python files, and shows their errors without our own frames."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from instar_protocol.errors import InstarError

_PACKAGES = ("instar", "instar_protocol", "instar_services")
_folders: set[Path] = set()  # of the files loaded so far


def load_file(path: Path, name: str) -> ModuleType:
    """The file may import the files beside it."""
    for sibling in path.parent.glob("*.py"):
        loaded = Path(getattr(sys.modules.get(sibling.stem), "__file__", None) or sibling)
        if loaded != sibling and loaded.parent in _folders:  # an import would silently get that one
            raise InstarError(f"{sibling} and {loaded} cannot both be imported: rename one")
    _folders.add(path.parent)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    return module


def load_function(place: str) -> Callable[..., Any]:
    """From `file.py:name`. Functions of one file share its module."""
    path, _, name = place.rpartition(":")
    key = f"instar_user_{path.encode().hex()}"
    try:
        function = getattr(sys.modules.get(key) or load_file(Path(path), key), name, None)
    except (Exception, SystemExit) as error:
        raise InstarError(f"{path} failed to load:\n{users_traceback(error)}") from None
    if not callable(function):
        raise InstarError(f"{path} has no function {name}")
    return function


def users_traceback(error: BaseException) -> str:
    if isinstance(error, InstarError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    ours = [f"{sys.modules[name].__path__[0]}/" for name in _PACKAGES if name in sys.modules]
    noise = (*ours, "<frozen importlib")
    theirs = [frame for frame in report.stack if not frame.filename.startswith(noise)]
    if theirs or isinstance(error, SyntaxError):
        report.stack = traceback.StackSummary.from_list(theirs)
    return "".join(report.format()).strip()[-8000:].encode(errors="replace").decode()
