"""Interpret the text of a table's cell as a name, a number or a blank."""

import re
import unicodedata

# These are the ways in which spreadsheets, R and pandas write a cell that has no value.
BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-", "?"}
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
ZERO_DECIMALS = re.compile(r"(\d+)[.,]0+")


def normalize_name(text: str) -> str:
    """Return a name in lower case with single spaces between its words, so that "Image_ID" matches "image id"."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", text).casefold().strip())


def parse_number(text: str) -> float | None:
    """Return the finite number in `text`, which may have a decimal point or a decimal comma, or else None."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if abs(number) < float("inf") else None


def parse_range(text: str) -> range | None:
    """Return the whole numbers that text such as `18..90` stands for, both ends included, or else None."""
    ends = re.fullmatch(r"(-?\d{1,9}) *\.\. *(-?\d{1,9})", text)
    return range(int(ends[1]), int(ends[2]) + 1) if ends else None


def strip_zero_decimals(text: str) -> str:
    """Turn `12.0` into `12`, to restore an id that some program saved as a number. Leading zeros are kept."""
    return match[1] if (match := ZERO_DECIMALS.fullmatch(text)) else text


def clean_cells(cells: list[str]) -> list[str]:
    """Strip surrounding spaces, remove zero-width spaces, and give accented letters one Unicode form."""
    return [
        cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\u200b", "").strip()
        for cell in cells
    ]


def is_blank(cell: str) -> bool:
    return cell.casefold() in BLANKS


def comparable(grade: str) -> float | str:
    """Return a form of a grade in which spellings such as "2" and "2.0", or "Mild" and "mild", are equal."""
    number = parse_number(grade)
    return normalize_name(grade) if number is None else number
