"""A tool's JSON schema, as an MCP tool has one: what it refuses, and which values are its defaults.

LangChain passes such a tool's arguments on unchecked. The receiver's refusal would then leave the write unknown.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from .._shared.arguments import MISSING

if TYPE_CHECKING:
    from jsonschema import ValidationError

_MOST_SPELLINGS = 256
_LONGEST_COMPLAINT = 300
_DEEPEST = 32  # A schema may refer to itself.


class JsonSchema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        top = self._resolved(schema)
        self.properties: Mapping[str, Any] = top.get("properties") or {}
        self._required = top["required"] if isinstance(top.get("required"), list) else []

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        kind = jsonschema.validators.validator_for(self._root, default=jsonschema.Draft202012Validator)
        return kind(self._root, registry=referencing.Registry())  # With this, a `$ref` to a URL is never fetched.

    def missing(self, given: Mapping[str, Any]) -> list[str]:
        """The required arguments that are not given."""
        return [name for name in self._required if name not in given]

    def complaints(self, given: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
        """Each other fault: the argument that has it, if it is one argument's, and a sentence about it.

        Keep it off an event loop: its first use imports jsonschema, which reads files.
        """
        with suppress(Exception):  # What a faulty schema cannot judge is left to the receiver.
            from jsonschema.exceptions import best_match

            for error in self._validator.iter_errors(dict(given)):
                is_in_missing = not error.path and error.validator_value is self._required
                if not is_in_missing and not self._is_only_quoted(error):
                    cause = best_match([error])
                    place = ".".join(map(str, cause.absolute_path)) or "the arguments"
                    yield next(map(str, error.path), None), f"In {place}, {cause.message[:_LONGEST_COMPLAINT]}."

    def default(self, name: str) -> Any:
        """The default of the argument `name`, or `MISSING`."""
        return self._resolved(self.properties.get(name)).get("default", MISSING)

    def with_defaults(self, name: str, value: Any) -> Any:
        """The argument `name`, which may be `MISSING`, with each default that it leaves out filled in."""
        return self._filled(self.properties.get(name), value, _DEEPEST)

    def spellings(self, name: str, value: Any) -> list[Any]:
        """The ways to give the same argument, with more or fewer of its defaults left out."""
        filled = self.with_defaults(name, value)
        return [*self._spellings(self.properties.get(name), filled), filled]

    def _is_only_quoted(self, error: ValidationError) -> bool:
        """Whether the value is right but for being in a string, such as "20", which most receivers accept."""
        if not isinstance(error.instance, str) or error.validator not in ("type", "anyOf", "oneOf"):
            return False
        try:
            return bool(self._validator.evolve(schema=error.schema).is_valid(json.loads(error.instance)))
        except ValueError:
            return False

    def _filled(self, schema: Any, value: Any, depth: int) -> Any:
        schema = self._resolved(schema)
        if value is MISSING:
            value = schema.get("default", MISSING)
        if depth and isinstance(value, dict) and (fields := schema.get("properties")):
            filled = {name: self._filled(fields[name], value.get(name, MISSING), depth - 1) for name in fields}
            return value | {name: part for name, part in filled.items() if part is not MISSING}
        if depth and isinstance(value, list):
            return [self._filled(schema.get("items"), item, depth - 1) for item in value]
        return value

    def _spellings(self, schema: Any, filled: Any) -> list[Any]:
        """Those that leave out the most come first. `MISSING` is one if the whole value is the default."""
        schema = self._resolved(schema)
        found: Iterator[Any]
        if isinstance(filled, dict) and (fields := schema.get("properties")):
            choices = itertools.product(*(self._spellings(fields.get(name), part) for name, part in filled.items()))
            found = (
                {n: part for n, part in zip(filled, parts, strict=True) if part is not MISSING} for parts in choices
            )
        elif isinstance(filled, list):
            found = map(list, itertools.product(*(self._spellings(schema.get("items"), item) for item in filled)))
            found = (items for items in found if not any(item is MISSING for item in items))
        else:
            found = iter([filled])
        default = self._filled(schema, MISSING, _DEEPEST)
        is_default = (
            default is not MISSING and default == filled and isinstance(default, bool) == isinstance(filled, bool)
        )
        return [*([MISSING] if is_default else []), *itertools.islice(found, _MOST_SPELLINGS)]

    def _resolved(self, schema: Any) -> Mapping[str, Any]:
        """`schema`, merged with what its `$ref` points to, or with its one alternative that is not null."""
        merged: dict[str, Any] = {}
        for _ in range(_DEEPEST):
            if not isinstance(schema, Mapping):
                break
            merged = {**schema, **merged}
            alternatives = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or ()
            others = [each for each in alternatives if isinstance(each, Mapping) and each.get("type") != "null"]
            schema = self._target(schema["$ref"]) if "$ref" in schema else others[0] if len(others) == 1 else None
        return merged

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for name in path:
            found = found.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return found
