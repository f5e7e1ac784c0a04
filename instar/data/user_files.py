"""Loads users' Python files, and shows their errors without our own frames."""

import concurrent.futures.thread
import importlib.machinery
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from instar_protocol.errors import InstarError

_OUR_PACKAGES = ("instar", "instar_protocol", "instar_services")
_MAX_TRACEBACK_CHARACTERS = 8000
_user_folders: set[Path] = set()  # that `load_file` has put on sys.path, and so are global to the process too


def load_file(path: Path, name: str) -> ModuleType:
    """Runs a file as the module `name`, and returns that module. The file may import the files beside it."""
    _check_sibling_names(path.parent)
    _user_folders.add(path.parent)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    return module


def load_function(place: str) -> Callable[..., Any]:
    """Returns the function that `file.py:name` names. Functions of one file share its module."""
    path, _, name = place.rpartition(":")
    module_name = f"instar_user_{path.encode().hex()}"
    try:
        module = sys.modules.get(module_name)
        if module is None:
            module = load_file(Path(path), module_name)
        function = getattr(module, name, None)
    except (Exception, SystemExit) as error:
        raise InstarError(f"{path} failed to load:\n{users_traceback(error)}") from None
    if not callable(function):
        raise InstarError(f"{path} has no function {name}")
    return function


def import_function(place: str) -> Callable[..., Any]:
    """Returns the function that `file.py:name` names, or `module:name` from an installed package."""
    module, _, name = place.rpartition(":")
    if not module or not name.isidentifier():
        raise InstarError(f"cannot load {place!r}: expected file.py:function or module:function")
    if module.endswith(".py"):
        return load_function(place)
    try:
        function = pkgutil.resolve_name(place)
    except (Exception, SystemExit) as error:
        raise InstarError(f"{place} failed to load:\n{users_traceback(error)}") from None
    if not callable(function):
        raise InstarError(f"{place} is not a function")
    return function


def users_traceback(error: BaseException) -> str:
    """Formats an error with only the user's frames. If there are none, the fault is ours, and all frames stay."""
    if isinstance(error, InstarError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    our_folders = [f"{sys.modules[name].__path__[0]}/" for name in _OUR_PACKAGES if name in sys.modules]
    hidden = (*our_folders, "<frozen importlib", concurrent.futures.thread.__file__)
    users_frames = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    if users_frames or isinstance(error, SyntaxError):  # a syntax error names its place without a frame
        report.stack = traceback.StackSummary.from_list(users_frames)
    text = "".join(report.format()).strip()[-_MAX_TRACEBACK_CHARACTERS:]
    return text.encode(errors="replace").decode()  # the bus cannot carry half of a surrogate pair


def _check_sibling_names(folder: Path) -> None:
    """Refuses a file named like a module from another of the user's folders, which an import would silently get."""
    for sibling in folder.glob("*.py"):
        imported_file = getattr(sys.modules.get(sibling.stem), "__file__", None)
        if not imported_file:
            continue
        imported = Path(imported_file)
        if imported != sibling and imported.parent in _user_folders:
            raise InstarError(f"{sibling} and {imported} cannot both be imported: rename one")
