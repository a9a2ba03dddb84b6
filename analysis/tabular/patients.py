"""Recognise the columns that may name a patient, and the signs that one patient is written in several ways.

Tables of labels and tables of predictions are held to the same rules.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list
from analysis.tabular.cells import is_blank, normalize_name

# These patterns are matched against whole names, as `normalize_name` spells them.
ID = r"( ?(id|ids|uid|no|nr|num|number|code|key|hash|index|idx|name|#)\.?)?"
PATIENT = rf"(patient|subject|participant|person){ID}|group ?id|groups"
MAYBE_PATIENT = (
    rf"(.* )?(patient|subject|participant|person|subj|pat|pt|case|study|exam|examination|accession|visit|eye|lesion"
    rf"|slide|specimen|donor|animal|plant){ID}|pid|mrn|group|study ?instance ?uid"
)
DAMAGED_ID = re.compile(r"#\S+[!?]|\d([.,]\d+)?e\+\d+", re.IGNORECASE)  # such as #REF! and 1.23E+11


def patient_columns(header: Iterable[str]) -> list[str]:
    """Return the columns that may name the patient. Those that match `PATIENT`, and so surely do, come first."""
    columns = [name for name in header if re.fullmatch(f"{PATIENT}|{MAYBE_PATIENT}", normalize_name(name))]
    return sorted(columns, key=lambda name: not re.fullmatch(PATIENT, normalize_name(name)))


def plain_spelling(name: str) -> tuple[str, ...]:
    """Return a form of a name without its letter case, leading zeros, spaces and punctuation."""
    return tuple(piece.lstrip("0") for piece in re.findall(r"\d+|[^\W\d_]", name.casefold()))


def similar_names(names: Iterable[str]) -> list[list[str]]:
    """Return the sets of names that differ only in letter case, leading zeros or punctuation, such as 007 and 7."""
    by_spelling = defaultdict(list)
    for name in dict.fromkeys(names):
        by_spelling[plain_spelling(name)].append(name)
    return [alike for alike in by_spelling.values() if len(alike) > 1]


def patient_problems(names: Iterable[str]) -> list[str]:
    """Return a message for each sign that these names do not tell the patients apart."""
    distinct, problems = list(dict.fromkeys(names)), []
    if similar := similar_names(distinct):
        examples = abbreviate_list((" and ".join(map(repr, alike)) for alike in similar), EXAMPLES_SHOWN, "; ")
        problems.append(
            f"some patients' names differ only in leading zeros or punctuation ({examples}). Write each patient in "
            "one way. If they are different people, add a letter to one of the names."
        )
    if damaged := [repr(name) for name in distinct if is_blank(name) or DAMAGED_ID.fullmatch(name)]:
        problems.append(
            f"some patients' names are blanks, or ids that a spreadsheet has changed "
            f"({abbreviate_list(damaged, EXAMPLES_SHOWN)}). Restore the real ids, or leave those images out."
        )
    return problems
