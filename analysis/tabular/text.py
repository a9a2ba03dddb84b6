"""Decode a text file as editors and spreadsheets save it."""

import codecs

from analysis.errors import InputError

# UTF-32's marks come first, since one of them begins with one of UTF-16's.
BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def decode(content: bytes, name: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with every kind of line ending made a newline."""
    for encoding in _likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
    raise InputError(f"{name} is not a text file in an encoding that can be recognised. Save it as UTF-8.")


def _likely_encodings(content: bytes) -> list[str]:
    for mark, encoding in BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return [encoding]
    start = content[:400]
    # Mostly Latin text in UTF-16 without a mark has a zero in every other byte.
    if start[1::2].count(0) > len(start) / 4:
        return ["utf-16-le"]
    if start[0::2].count(0) > len(start) / 4:
        return ["utf-16-be"]
    return ["utf-8", "cp1252"]
