"""Pack and describe an external test set, and leave out what it shares with its parent dataset."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from analysis.errors import EXAMPLES_SHOWN, InputError, abbreviate_list, pluralize
from analysis.stored.plan import StoredExternal, nameless
from orchestrator.planning.attributes_file import save_attributes
from orchestrator.planning.copy_findings import find_copies
from trainables.data.dataset import Dataset
from trainables.data.packing import pack, without_rows
from trainables.data.patients import find_patients, shares_no_patient
from trainables.data.samples import Samples
from trainables.data.source import Dropped, Listing, Source, count_reasons

IS_A_COPY = "it is a copy of an image of the dataset"
SHARES_A_PATIENT = "its patient is also in the dataset"


@dataclass
class ExternalSet:
    """One of a dataset's external sets. At first only its labels are read. `pack` reads the images."""

    source: Source  # with its parent's preprocessing
    listing: Listing  # with its parent's classes and ranks
    parent: Listing
    inherits_bits: bool
    packed: Dataset | None = None
    dropped_in_packing: list[Dropped] = field(default_factory=list)
    attributes_file: str = ""

    @property
    def samples(self) -> Samples:
        return self.listing.samples if self.packed is None else self.packed.samples

    @property
    def dropped(self) -> list[Dropped]:
        return self.listing.dropped + self.dropped_in_packing

    def check_patients(self) -> None:
        """Raise InputError if some patients' names are also the parent's, and nothing says what that means."""
        if self.source.same_patients is None and (shared := self._shared_patients()):
            names = dict.fromkeys(shared.values())
            raise InputError(
                f"its dataset also names {len(names):,} of its patients ({abbreviate_list(names, EXAMPLES_SHOWN)}). "
                f"If they are the same people, give the set `same_patients: true`, which leaves out their "
                f"{pluralize(len(shared), 'image')}. If the two only number their patients alike, give it "
                "`same_patients: false`."
            )

    def _shared_patients(self) -> dict[str, str]:
        """Return the group of each image, by its id, whose patient's name the parent has too in some spelling."""
        known, own, samples = set(self.parent.spellings().values()), self.listing.spellings(), self.listing.samples
        return {
            each: group for each, group in zip(samples.ids, samples.groups or (), strict=False) if own[group] in known
        }

    def pack(self, cache: Path) -> None:
        self.packed, self.dropped_in_packing = pack(self.source, self.listing, cache, self.inherits_bits)

    def leave_out_shared(self, parent: Samples, cache: Path) -> None:
        """Pack the set again without its copies of the packed parent's images, and without the parent's patients.

        A patient of whom both have one image is the parent's, whatever the name.
        """
        assert self.packed is not None
        samples, shared = self.samples, self._shared_patients() if self.source.same_patients else {}
        is_copy = samples.has_copy_in(parent)
        is_kept = shares_no_patient(find_patients(samples), is_copy | [each in shared for each in samples.ids])
        if not is_kept.any():
            raise InputError(
                "each of its images is a copy of one of its dataset's, or shows one of the same patients, so none is "
                "left to score. Remove the set, or `exclude` those images from the dataset."
            )
        if rows := np.flatnonzero(~is_kept).tolist():
            self.dropped_in_packing += [
                Dropped(samples.ids[row], IS_A_COPY if is_copy[row] else SHARES_A_PATIENT) for row in rows
            ]
            self.packed = without_rows(self.packed, rows, cache)
        self.attributes_file = save_attributes(self.packed, self.listing.attributes)

    def cautions(self) -> list[str]:
        """Return what a reader of the set's results should know, without naming a patient or a file."""
        samples, messages = self.samples, []
        if self.parent.samples.groups and not samples.groups:
            messages.append(
                "it names no groups, although its dataset does. Its intervals therefore count each image as a "
                "patient, and shared patients cannot be found."
            )
        if empty := [name for name, count in zip(self.listing.classes, samples.counts, strict=True) if not count]:
            messages.append(f"it has no images of these classes, which keep their ranks: {abbreviate_list(empty)}.")
        if len(parts := set(samples.parts or ())) > 1:
            messages.append(f"all its images are scored, whatever their part ({abbreviate_list(sorted(parts))}).")
        if (own_copies := find_copies(samples)).with_different_grades:
            messages.append(f"{own_copies.describe_grades()}.")
        return messages

    def findings(self) -> list[str]:
        """Describe the dropped rows for the terminal, with their real names."""
        rows = abbreviate_list((f"{where}: {reason}" for where, reason in self.dropped), 3, "; ")
        return [f"{pluralize(len(self.dropped), 'row')} dropped ({rows})."] if self.dropped else []

    def stored(self) -> StoredExternal:
        """Summarise the packed set for the plan that is stored with the sweep."""
        assert self.packed is not None
        return StoredExternal(
            fingerprint=self.packed.fingerprint,
            counts=self.samples.counts.tolist(),
            dropped=len(self.dropped),
            exclusions=count_reasons([Dropped(where, nameless(reason)) for where, reason in self.dropped]),
            attributes_file=self.attributes_file,
        )
