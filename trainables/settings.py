"""The base of everything that a sweep file sets, and the hash that names a thing by its content."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator

from analysis.errors import describe_unknown


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_nearest_key(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            problems: list[Any] = error.errors()
            for problem in problems:
                if problem["type"] == "extra_forbidden":
                    known = [field.alias or name for name, field in cls.model_fields.items()]
                    message = describe_unknown("key", str(problem["loc"][-1]), known)
                    problem.update(type="value_error", ctx={"error": ValueError(message)})
            raise ValidationError.from_exception_data(cls.__name__, problems) from None


def content_hash(content: object) -> str:
    """16 hexadecimal digits that depend only on the JSON value of `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
