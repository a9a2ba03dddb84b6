"""Recognise the columns that may name a patient, and the signs that one patient is written in several ways.

Tables of labels and tables of predictions are held to the same rules.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list
from analysis.tables.cells import is_blank, normalize_name, strip_zero_decimals

# These patterns are matched against whole names, as `normalize_name` spells them.
ID = r"( ?(id|ids|uid|no|nr|num|number|code|key|hash|index|idx|name|#)\.?)?"
PATIENT = rf"(patient|subject|participant|person){ID}|group ?id|groups"
LONG_ID = (
    rf"( ?(id|uuid|guid|identifier|ref|reference|pseudonym))?{ID}( (x|y|anon|hashed))?"  # x and y come from a join.
)
PERSON = (
    rf"(id |(anon|anonymi[sz]ed|pseudo|hashed) )?(patient|subject|participant|person|mrn){LONG_ID}"
    r"|(medical record|nhs|hospital) ?(no|nr|num|number)\.?|(anon|pseudo|nhs) ?id"
)
MAYBE_PATIENT = (
    rf"(.* )?(patient|subject|participant|person|subj|pat|pt|case|study|exam|examination|accession|visit|eye|lesion"
    rf"|slide|specimen|donor|animal|plant){LONG_ID}|pid|group|study ?instance ?uid"
)
# Of the columns that may name the patient, those that match an earlier pattern are more likely to.
LIKELIHOODS = PATIENT, PERSON, r".*(patient|subj|participant|person|donor|animal|plant|\b(pid|pat|pt)).*", ".*"
DAMAGED_ID = re.compile(r"#\S+[!?]|\d([.,]\d+)?e\+\d+", re.IGNORECASE)  # such as #REF! and 1.23E+11


def patient_columns(header: Iterable[str]) -> list[str]:
    """Return the columns that may name the patient, the likeliest first."""
    columns = [name for name in header if re.fullmatch(f"{PATIENT}|{PERSON}|{MAYBE_PATIENT}", normalize_name(name))]
    return list(
        dict.fromkeys(
            name for pattern in LIKELIHOODS for name in columns if re.fullmatch(pattern, normalize_name(name))
        )
    )


def names_a_person(column: str) -> bool:
    """Check whether a column surely names people, and not their visits, eyes or groups."""
    return bool(re.fullmatch(PERSON, normalize_name(column)))


def count_divided(patients: Iterable[str], groups: Iterable[str | None]) -> int:
    """Count the patients whose images are in several groups. A name that all images share is a placeholder."""
    groups_of = defaultdict(set)
    for patient, group in set(zip(patients, groups, strict=True)):
        if group and not is_blank(patient):
            groups_of[plain_spelling(patient)].add(plain_spelling(group))
    return sum(len(each) > 1 for each in groups_of.values()) if len(groups_of) > 1 else 0


def plain_spelling(name: str) -> tuple[str, ...]:
    """Return a form of a name without its letter case, leading zeros, spaces, punctuation and final .0."""
    plain = strip_zero_decimals(unicodedata.normalize("NFKC", name)).casefold()  # Digits may be of full width.
    return tuple(piece.lstrip("0") for piece in re.findall(r"\d+|[^\W\d_]", plain))


def similar_names(names: Iterable[str]) -> list[list[str]]:
    """Return the sets of names that differ only in letter case, leading zeros or punctuation, such as 007 and 7."""
    by_spelling = defaultdict(list)
    for name in dict.fromkeys(names):
        by_spelling[plain_spelling(name)].append(name)
    return [alike for alike in by_spelling.values() if len(alike) > 1]


def patient_problems(names: Iterable[str], whose: str = "patients") -> list[str]:
    """Return a message for each sign that these names do not tell the patients, or the cases, apart."""
    distinct, problems = list(dict.fromkeys(names)), []
    if similar := similar_names(distinct):
        examples = abbreviate_list((" and ".join(map(repr, alike)) for alike in similar), EXAMPLES_SHOWN, "; ")
        problems.append(
            f"some {whose}' names differ only in leading zeros or punctuation ({examples}). Write each in "
            f"one way. If they are different {whose}, add a letter to one of the names."
        )
    if damaged := [repr(name) for name in distinct if is_blank(name) or DAMAGED_ID.fullmatch(name)]:
        problems.append(
            f"some {whose}' names are blanks, or ids that a spreadsheet has changed "
            f"({abbreviate_list(damaged, EXAMPLES_SHOWN)}). Restore the real ids, or leave those images out."
        )
    return problems
