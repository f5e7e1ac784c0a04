"""A plain or async function as a tool: its schema, the check of its arguments, and its call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match

from instar.agents.runner import call_user
from instar.agents.tools.source import ToolError
from instar.data.user_files import import_function
from instar_protocol.errors import InstarError, describe

_HOW_TO_DESCRIBE = "A tool needs a type hint for each parameter, and a docstring that describes each under `Args:`."


class FunctionTool:
    """The function at `place`, which is "file.py:name" or "module:name". All of a worker's episodes share it."""

    def __init__(self, place: str) -> None:
        self.origin = place
        self._function = import_function(place)
        schema = _schema_of(self._function, place)
        schema["function"]["name"] = place.rpartition(":")[2]  # a decorator may have changed `__name__`
        self.schemas = [schema]
        self._validator = _validator_of(schema["function"]["parameters"], place)

    def session(self) -> "FunctionTool":
        """Returns the tool itself, since a function has nothing to open."""
        return self

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Checks the arguments against the schema, and returns the function's result as text."""
        problem = best_match(self._validator.iter_errors(arguments))
        if problem:
            where = "".join(f"{part}: " for part in problem.absolute_path)
            raise ToolError(f"bad arguments: {where}{problem.message}")
        try:
            return str(await call_user(functools.partial(self._function, **arguments)))
        except (Exception, SystemExit) as error:
            raise ToolError(describe(error)) from None

    async def close(self) -> None:
        """Does nothing."""


def _schema_of(function: Callable[..., Any], place: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # slow to import

    if not inspect.isroutine(inspect.unwrap(function)):
        raise InstarError(f"the tool {place} is not a function")
    try:
        parameters = inspect.signature(function).parameters.values()
        schema = get_json_schema(function)
    except Exception as error:  # Transformers' own two, and whatever a hint raises when it is evaluated
        raise InstarError(f"the tool {place} has no schema: {error}\n{_HOW_TO_DESCRIBE}") from None
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InstarError(f"the tool {place} must take each argument by its name, which `{parameter}` does not")
    return schema


def _validator_of(parameters: dict[str, Any], place: str) -> Draft202012Validator:
    schema = _with_nulls(parameters) | {"additionalProperties": False}
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:  # Transformers has types for images and tensors
        raise InstarError(f"the tool {place} takes a value that a model cannot write: {error.instance}") from None
    return Draft202012Validator(schema)


def _with_nulls(schema: Any) -> Any:
    """Rewrites each "nullable", which Transformers writes for `X | None` and JSON Schema does not know."""
    if isinstance(schema, list):
        return [_with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = {key: _with_nulls(value) for key, value in schema.items()}
    if schema.get("nullable") is True:
        return {"if": {"type": "null"}, "else": rewritten}
    return rewritten
