"""Describes the public surface of whichever Instar is importable. As a program, it prints that as JSON."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re

import msgspec
import typer.main

import instar_protocol
from instar_services.cli import app
from instar_services.config import Config

LIBRARY = ["instar", "instar.agents", "instar.algorithms", "instar.sandbox"]
PROTOCOL = [f"instar_protocol.{module.name}" for module in pkgutil.iter_modules(instar_protocol.__path__)]


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return [name for name in own if not name.startswith("_") and callable(getattr(module, name))]


def parameters(function):
    """Each one as a `def` shows it, without annotations. A `*` stands before those that need their keyword."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    texts = [re.sub(r" at 0x\w+", "", str(parameter)) for parameter in bare]
    kinds = [parameter.kind for parameter in bare]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        texts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return texts


def members(cls):
    """Its public methods, properties and fields, without those that it inherits from other libraries."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("instar")]
    names = {name for base in ours for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    protocols = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__")
    return sorted(name for name in names if not name.startswith("_") or name in protocols)


def describe(value):
    """None for data. For what can be called, its parameters, after "async" if it must be awaited."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return ["async"] * inspect.iscoroutinefunction(value) + parameters(value)


def names():
    found = {}
    for module in map(importlib.import_module, LIBRARY + PROTOCOL):
        for name in public_names(module):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = describe(value)
            for member in members(value) if inspect.isclass(value) else []:
                found[f"{module.__name__}:{name}.{member}"] = describe(getattr(value, member, None))
    return found


def commands():
    """The arguments of each, in order, and each flag with its default."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        found[name] = [("..." if each.nargs < 0 else "one") + "?" * (not each.required) for each in arguments]
        for option in (each for each in command.params if each.param_type_name == "option"):
            for flag in option.opts + option.secondary_opts:
                found[f"{name} {flag}"] = {"default": option.default, "required": option.required}
                found[f"{name} {flag}"]["takes_value"] = not option.is_flag
    return found


def config_keys():
    """Each key's JSON schema, which has its default and the values that it accepts."""
    tables = msgspec.json.schema(Config)["$defs"]
    sections = {
        name: tables[table["$ref"].rpartition("/")[2]] for name, table in tables["Config"]["properties"].items()
    }
    sections["source"] = tables["SourceConfig"]
    return {f"{name}.{key}": schema for name, table in sections.items() for key, schema in table["properties"].items()}


def surface():
    return {"names": names(), "commands": commands(), "config": config_keys()}


if __name__ == "__main__":
    entries = {f"{kind} {key}": value for kind, table in surface().items() for key, value in table.items()}
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n}")
