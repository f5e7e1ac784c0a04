"""The part of a grammar for a call's arguments, in each of the forms in which models write them."""

import json
import re
from typing import Any

from instar.tokens.lark import ANY_TEXT, Lark, either, pattern, quoted
from instar.tokens.reply_syntax import BareKeyArguments, CallSyntax, TaggedArguments
from instar.tokens.tool_schemas import Schema, branches

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "discriminator", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_KNOWN_EVERYWHERE = {"type", "$schema", *_ANNOTATIONS, *_DEFINITIONS}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_TAG = re.compile(r"<[^<>]+>")
_TRIMMED_TEXT = r"/(?s:[^\s\x1c-\x1f](.*[^\s\x1c-\x1f])?)?/"  # what Python's `strip` leaves as it is


def arguments_part(lark: Lark, syntax: CallSyntax, schema: Schema, name: str) -> str:
    """Returns a part for arguments that fit the schema. `name` is a start for rule names that no other tool has.

    Raises ValueError for a schema that the model's form cannot follow.
    """
    schema = _closed({"type": "object"} | schema)
    if schema["type"] != "object":
        raise ValueError("a tool's parameters must be of the type object")
    lark.note(json.dumps(schema, ensure_ascii=False))
    if isinstance(syntax.arguments, TaggedArguments):
        return _Tagged(lark, syntax.arguments, syntax.close, schema).arguments()
    if isinstance(syntax.arguments, BareKeyArguments):
        return _BareKeys(lark, syntax.arguments.quote, syntax.close, schema, name).value(schema)
    return lark.json(schema)


def _closed(schema: Schema) -> Schema:
    """Returns the schema with no arguments but its own, unless it says something of others."""
    properties = schema.get("properties")
    is_plain = isinstance(properties, dict) and schema.keys() <= _KNOWN_EVERYWHERE | {"properties", "required"}
    if is_plain and all(key in schema["properties"] for key in schema.get("required", ())):
        return schema | {"additionalProperties": False}
    return schema


class _Tagged:
    """Arguments that each have tags of their own."""

    def __init__(self, lark: Lark, syntax: TaggedArguments, call_close: str, root: Schema) -> None:
        self._lark = lark
        self._syntax = syntax
        self._root = root
        self._closing_tags = _TAG.findall(syntax.close) + _TAG.findall(call_close)[-1:]

    def arguments(self) -> str:
        schema, *others = branches(self._root, self._root)
        if others:
            raise ValueError("in this model's calls, the arguments cannot have alternatives as a whole")
        parts = []
        for key, value, is_required in _properties(schema, r"[^<>\n]+"):
            argument = self._argument(quoted(key), value)
            parts.append(argument if is_required else f"{argument}?")
        if not parts and (others_schema := schema.get("additionalProperties", True)) is not False:
            if others_schema not in (True, {}):  # the parser would leave each value as text
                raise ValueError("in this model's calls, additionalProperties cannot be a schema")
            parts.append(self._argument("/[A-Za-z0-9_-]+/", {}) + "*")
        return " ".join(parts)

    def _argument(self, key: str, schema: Any) -> str:
        lark = self._lark
        syntax = self._syntax
        texts = []
        others = []
        for branch in branches(schema, self._root):
            kind = branch.get("type", "string")
            if kind == "string":
                texts.append(_string(lark, branch, self._closing_tags))
            elif kind == "boolean" and syntax.python_booleans:
                others += [quoted(str(value)) for value in ([branch["const"]] if "const" in branch else [True, False])]
            else:
                others.append(lark.json(_standalone(branch, self._root)))
        values = [f"{either(others)} {lark.markup(syntax.close)}"] if others else []
        if texts:  # the parser strips a string, which must fit the schema after that
            text = lark.terminal(f"{either(texts)} & {_TRIMMED_TEXT}")
            values.append(lark.then_markup(text, syntax.close))
        return lark.rule(f"{lark.markup(syntax.open)} {key} {lark.markup(syntax.middle)} {_any(values)}")


class _BareKeys:
    """Values that are like JSON, but for their keys and strings."""

    def __init__(self, lark: Lark, quote: str, call_close: str, root: Schema, name: str) -> None:
        self._lark = lark
        self._quote = quote
        self._banned = [quote, *_TAG.findall(call_close), "\x01", "\x02"]  # the parser's own marks are the last two
        self._root = root
        self._name = name
        self._rules: dict[str, str] = {}  # by the schema's text, so that a schema can hold itself

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = f"{self._name}_{len(self._rules)}"
            self._lark.define(self._rules[key], _any([self._branch(each) for each in branches(schema, self._root)]))
        return self._rules[key]

    def _branch(self, schema: Schema) -> str:
        lark = self._lark
        kind = schema.get("type")
        if kind is None:
            return self.value(schema | _ANY_TYPE)
        if kind == "string":
            text = _string(lark, schema, self._banned)
            return f"{lark.markup(self._quote)} {lark.then_markup(text, self._quote)}"
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        return lark.json(_standalone(schema, self._root))

    def _members(self, schema: Schema) -> str:
        some = ""  # one or more of the members so far
        may_be_empty = True
        for key, value, is_required in _properties(schema, r"\w+"):
            member = f'{quoted(key)} ":" {self.value(value)}'
            ways = [f'{some} ("," {member}){"" if is_required else "?"}'] if some else []
            some = self._lark.rule(either([*ways, member] if may_be_empty else ways))
            may_be_empty = may_be_empty and not is_required
        if not some and (others := schema.get("additionalProperties", True)) is not False:
            member = f'/[A-Za-z0-9_]+/ ":" {self.value(others)}'
            some = f'({member} ("," {member})*)'
        return f"{some}?" if some and may_be_empty else some

    def _items(self, schema: Schema) -> str:
        _require_known(schema)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return ""
        item = self.value(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"


def _properties(schema: Schema, key_pattern: str) -> list[tuple[str, Any, bool]]:
    """Returns each property's name and schema, and whether it is required."""
    _require_known(schema)
    required = schema.get("required", [])
    properties = dict(schema.get("properties", {}))
    for key in required:
        properties.setdefault(key, schema.get("additionalProperties", True))
    for key in properties:
        if not re.fullmatch(key_pattern, key):
            raise ValueError(f"this model's calls cannot hold the name {key!r:.100}")
    return [(key, value, key in required) for key, value in properties.items()]


def _string(lark: Lark, schema: Schema, banned: list[str]) -> str:
    """Returns a terminal for the text of a string, with no quotes or escapes, that spells nothing `banned`.

    A `format` is not enforced.
    """
    if "const" in schema:
        return lark.without(*banned, text=quoted(schema["const"]))
    _require_known(schema)
    least = schema.get("minLength", 0)
    most = schema.get("maxLength")
    regex = schema.get("pattern", "")

    # llguidance gives up on counting characters while it watches for tags, so a counted string starts no tag at all.
    if least > 1 or most is not None or ("{" in regex and "<" not in regex):
        character = f"[^{''.join(sorted({re.escape(text[0]) for text in banned}))}]"
        parts = []
    else:
        character = "(?s:.)"
        parts = [lark.without(*banned)]
    parts.append(pattern(f"{character}{{{least:d},{'' if most is None else format(most, 'd')}}}"))

    if regex:  # which may match anywhere, unless it has anchors
        is_union = "|" in regex  # then an anchor may belong to just one side; to anchor all is to stay within it
        is_anchored = is_union and ("^" in regex or "$" in regex)
        before = "" if is_anchored or regex.startswith("^") else ANY_TEXT
        after = "" if is_anchored or regex.endswith("$") else ANY_TEXT
        parts.append(f"({before} {pattern(regex)} {after})")
    return lark.terminal(" & ".join(parts))


def _standalone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of a schema with the definitions that it may refer to."""
    text = json.dumps(schema)
    if '"$ref"' not in text:
        return schema
    definitions = {keyword: root[keyword] for keyword in _DEFINITIONS & root.keys()}
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', text + json.dumps(definitions)):
        raise ValueError("in this model's calls, a $ref must point into $defs")
    return schema | dict(sorted(definitions.items()))


def _require_known(schema: Schema) -> None:
    known = _KNOWN_EVERYWHERE | _OBJECT_KEYWORDS | _ARRAY_KEYWORDS | _STRING_KEYWORDS | _NUMBER_KEYWORDS
    if unknown := schema.keys() - known:
        raise ValueError(f"in this model's calls, {min(unknown)!r:.100} cannot be enforced")


def _any(parts: list[str]) -> str:
    if not parts:
        raise ValueError("a schema allows no value")
    return either(parts)
