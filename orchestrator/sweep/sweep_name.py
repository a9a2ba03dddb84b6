"""What a sweep may be called. `ordsweep rename` checks this without loading the rest of the schema, and torch."""

import re
import unicodedata


def validate_sweep_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w([\w .+-]{0,78}\w)?", name):
        raise ValueError(
            "a sweep's name is used as a folder name, so use up to 80 letters, digits, spaces and _ . + -, "
            "with a letter or digit at each end"
        )
    return name
