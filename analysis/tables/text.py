"""Decode a text file as editors and spreadsheets save it."""

import json
import logging

from bs4 import UnicodeDammit

from analysis.errors import InputError

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It would warn of bad characters even in an empty file.


def decode(content: bytes, name: str) -> str:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252, and turn every kind of line ending into a newline."""
    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    # Any other encoding is the library's guess, which is often wrong for a small file and would garble its names.
    is_guess = not encoding.startswith(("utf-", "windows-1252")) or decoded.contains_replacement_characters
    if (text and is_guess) or "\0" in text:
        raise InputError(f"{name} is not a text file in an encoding that can be recognised. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
