"""Reads a tool's JSON schema argument by argument, for the models that do not write their arguments as JSON."""

from typing import Any
from urllib.parse import unquote

from instar.tokens.messages import Tools

Schema = dict[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_STEPS = 1000  # references may form a cycle, or multiply


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Returns a schema as alternatives, each with no `$ref`, `anyOf` or `oneOf` at its top and one `type` at most.

    A value of an `enum` is an alternative of its own, with `const`. `root` is the schema that references point into.
    Raises ValueError for a schema that cannot be split so.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        schema = pending.pop(0)
        if schema is False:
            continue
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r:.100} is no schema")
        options = _options(schema, root)
        if options is not None:
            pending[:0] = options
        elif "enum" in schema or "const" in schema:
            values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
            found += [{"type": _TYPE_NAMES.get(type(value), "null"), "const": value} for value in values]
        else:
            found.append(schema)
    raise ValueError("a schema has too many alternatives, or refers only to itself")


def with_argument_types(tools: Tools) -> Tools:
    """Returns the tools with each argument's types spelled out, which Transformers' parser needs to read its value.

    It would leave a value as text if only a `$ref` or an `enum` gives the type.
    """
    typed = []
    for tool in tools:
        function = tool.get("function", tool)
        try:
            root = function["parameters"]
            properties = {key: {"type": _types(schema, root)} for key, schema in root["properties"].items()}
        except (ValueError, LookupError, TypeError, AttributeError):  # a schema that no grammar has checked
            typed.append(tool)
        else:
            typed.append({"type": "function", "function": function | {"parameters": {"properties": properties}}})
    return typed


def _types(schema: Any, root: Schema) -> list[str]:
    return list(dict.fromkeys(branch["type"] for branch in branches(schema, root) if "type" in branch))


def _options(schema: Schema, root: Schema) -> list[Any] | None:
    """Returns the simpler schemas of which this one is the union, or None if it is as simple as can be."""
    if "$ref" in schema:
        return [_merged(schema, "$ref", _resolve(schema["$ref"], root))]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in schema:
            options = _listed(schema, keyword)
            if keyword == "allOf" and len(options) != 1:
                raise ValueError("allOf may hold only one schema")
            return [_merged(schema, keyword, option) for option in options]
    if schema.get("nullable"):  # as Transformers marks an optional argument of a function
        return [schema | {"nullable": False}, {"type": "null"}]
    if isinstance(schema.get("type"), list) and not ("enum" in schema or "const" in schema):
        return [schema | {"type": name} for name in schema["type"]]
    return None


def _merged(schema: Schema, keyword: str, inner: Any) -> Any:
    """Returns the schema with `inner` in the place of one keyword."""
    if inner is True:
        inner = {}
    if not isinstance(inner, dict):
        return inner
    outer = {key: value for key, value in schema.items() if key != keyword}
    for key in (outer.keys() & inner.keys()) - {"title", "description", "default", "examples"}:
        if outer[key] != inner[key]:
            raise ValueError(f"{key} stands both beside and within {keyword}")
    return outer | inner


def _resolve(reference: Any, root: Schema) -> Any:
    target: Any = root
    start, *steps = unquote(str(reference)).split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    if start != "#" or target is None:
        raise ValueError(f"the $ref {reference!r:.100} names no part of its schema")
    return target


def _listed(schema: Schema, keyword: str) -> list[Any]:
    if not isinstance(schema[keyword], list):
        raise ValueError(f"{keyword} must be a list")
    return schema[keyword]
