"""Put into words what a dataset's identical images mean for a study."""

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list, pluralize
from analysis.results.stored_plan import StoredCopies
from trainables.data.copies import crosses_parts, duplicate_sets, grades_differ
from trainables.data.samples import PARTS, Samples


def find_copies(samples: Samples) -> StoredCopies:
    sets = duplicate_sets(samples)
    conflicting = [rows for rows in sets if grades_differ(samples, rows)]
    crossing = [rows for rows in sets if crosses_parts(samples, rows)]
    across_parts = []
    if samples.parts:
        for position, part in list(enumerate(PARTS))[:0:-1]:
            # A test image is spoilt by a copy in training or validation, and a validation image by one in training.
            leaking = [rows for rows in crossing if {samples.parts[row] for row in rows} & set(PARTS[:position])]
            leaking = [rows for rows in leaking if any(samples.parts[row] == part for row in rows)]
            if n_images := sum(samples.parts[row] == part for rows in leaking for row in rows):
                across_parts.append(
                    f"{n_images:,} of {pluralize(samples.parts.count(part), f'official {part} image')} "
                    f"{'has' if n_images == 1 else 'have'} an exact copy in the {' or '.join(PARTS[:position])} part "
                    f"({_name_sets(samples, leaking)})"
                )
    return StoredCopies(
        sets=len(sets),
        with_different_grades=len(conflicting),
        examples=_name_sets(samples, conflicting),
        across_parts=across_parts,
    )


def _name_sets(samples: Samples, sets: list[list[int]]) -> str:
    names = (abbreviate_list((samples.ids[row] for row in rows), EXAMPLES_SHOWN, " = ") for rows in sets)
    return abbreviate_list(names, EXAMPLES_SHOWN, "; ")
