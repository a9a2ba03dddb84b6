"""Name what a study graded, and so what its sentences count: single images, or cases of one or more."""

from typing import Literal

Unit = Literal["image", "case"]


def unit_words(unit: Unit) -> dict[str, str]:
    """Return the variables by which a template names the unit."""
    return {"unit": unit, "units": f"{unit}s", "a_unit": "an image" if unit == "image" else "a case"}
