"""Checking JSON bodies, with errors that name the parameter at fault."""

import json
from itertools import islice
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..messages import Failure
from .engine_client import ApiError


def parse_object(raw_body: bytes) -> dict[str, Any]:
    """Return the JSON object in a body, or raise `ApiError`."""
    try:
        entries = json.loads(raw_body)
    except (ValueError, RecursionError) as error:
        raise ApiError(Failure(400, f"the body is not JSON: {error}")) from None
    if not isinstance(entries, dict):
        raise ApiError(Failure(400, "the body must be a JSON object"))
    return entries


def is_unset(value: Any) -> bool:
    """Return whether a value is null or an empty list, which clients send for what they leave unsaid."""
    return value in (None, [])


class StrictModel(BaseModel):
    """A JSON object that takes no unknown key and converts no types."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_values(cls, entries: Any) -> Any:
        """Drop unset values, and all unknown keys but the first, since pydantic would describe each of a million."""
        if not isinstance(entries, dict):
            return entries
        names = cls.model_fields
        known = {key: entries[key] for key in names if not is_unset(entries.get(key))}
        unknown = ((key, value) for key, value in entries.items() if key not in names and not is_unset(value))
        return known | dict(islice(unknown, 1))

    @classmethod
    def check(cls, entries: dict[str, Any]) -> Self:
        """Return the checked object, or raise an `ApiError` that names the first parameter at fault."""
        try:
            return cls.model_validate(entries)
        except ValidationError as error:
            raise ApiError(_validation_failure(error)) from None


def _validation_failure(error: ValidationError) -> Failure:
    """Describe the first of pydantic's complaints. A nested parameter is named by its path, as in messages.0.role."""
    complaint = error.errors(include_input=False)[0]
    param = ".".join(map(str, complaint["loc"]))
    if complaint["type"] == "extra_forbidden":
        return Failure(400, f"{param} is not supported", param=param, code="unsupported_parameter")
    cause = complaint["msg"].removeprefix("Value error, ")
    return Failure(400, f"{param}: {cause}", param=param)
