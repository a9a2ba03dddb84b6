"""Put into words what a dataset's identical images mean for a study."""

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list, pluralize
from analysis.stored.plan import StoredCopies
from trainables.data.copies import crosses_parts, duplicate_sets, grades_differ
from trainables.data.samples import PARTS, Samples


def find_copies(samples: Samples, with_ids: bool = False, keeps_leaks: bool = False) -> StoredCopies:
    """`with_ids` is for the terminal: otherwise an image is called by its row, as the stored plan requires.

    `keeps_leaks` says that the official split is trained on as it is, so that copies across its parts matter.
    """
    names = samples.ids if with_ids else [f"image {row}" for row in range(len(samples))]
    sets = duplicate_sets(samples)
    conflicting = [rows for rows in sets if grades_differ(samples, rows)]
    crossing = [rows for rows in sets if crosses_parts(samples, rows)]
    across_parts = []
    if samples.parts and keeps_leaks:
        for position, part in list(enumerate(PARTS))[:0:-1]:
            # A test image is spoilt by a copy in training or validation, and a validation image by one in training.
            leaking = [rows for rows in crossing if {samples.parts[row] for row in rows} & set(PARTS[:position])]
            leaking = [rows for rows in leaking if any(samples.parts[row] == part for row in rows)]
            if n_images := sum(samples.parts[row] == part for rows in leaking for row in rows):
                across_parts.append(
                    f"{n_images:,} of {pluralize(samples.parts.count(part), f'official {part} image')} "
                    f"{'has' if n_images == 1 else 'have'} an exact copy in the {' or '.join(PARTS[:position])} part "
                    f"({_name_sets(names, leaking)})"
                )
    return StoredCopies(
        sets=len(sets),
        with_different_grades=len(conflicting),
        examples=_name_sets(names, conflicting),
        across_parts=across_parts,
    )


def _name_sets(names: list[str], sets: list[list[int]]) -> str:
    listed = (abbreviate_list((names[row] for row in rows), EXAMPLES_SHOWN, " = ") for rows in sets)
    return abbreviate_list(listed, EXAMPLES_SHOWN, "; ")
