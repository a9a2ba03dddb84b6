"""Pack and describe an external test set, and find what it shares with its parent dataset."""

from dataclasses import dataclass, field
from pathlib import Path

from analysis.errors import abbreviate_list, pluralize
from analysis.results.stored_plan import StoredAttributes, StoredExternal
from orchestrator.planning.copy_findings import find_copies
from trainables.data.dataset import Dataset
from trainables.data.inspection import is_nearly_black
from trainables.data.packing import pack
from trainables.data.samples import Samples
from trainables.data.source import Dropped, Listing, Source, count_reasons


@dataclass
class ExternalSet:
    """One of a dataset's external sets. At first only its labels are read. `pack` reads the images."""

    source: Source  # with its parent's preprocessing
    listing: Listing  # with its parent's classes and ranks
    packed: Dataset | None = None
    dropped_in_packing: list[Dropped] = field(default_factory=list)

    @property
    def samples(self) -> Samples:
        return self.listing.samples if self.packed is None else self.packed.samples

    @property
    def dropped(self) -> list[Dropped]:
        return self.listing.dropped + self.dropped_in_packing

    def pack(self, cache: Path) -> None:
        self.packed, self.dropped_in_packing = pack(self.source, self.listing, cache)

    def cautions(self, parent: Samples) -> list[str]:
        """Return a message for each thing about the set that is allowed, but changes what its results mean."""
        samples, messages = self.samples, list(self.listing.warnings)
        if copies := _shared_rows(samples.digests, parent.digests):
            messages.append(
                f"it shares {len(copies):,} of its {pluralize(len(samples), 'image')} with its dataset, byte for byte "
                f"({abbreviate_list((samples.ids[row] for row in copies), 3)}). Networks may be trained on them, "
                "which makes the external results look too good."
            )
        if samples.groups and (rows := _shared_rows(samples.groups, parent.groups)):
            names = dict.fromkeys(samples.groups[row] for row in rows)
            messages.append(
                f"it shares {pluralize(len(names), 'group')} (such as patients) with its dataset "
                f"({abbreviate_list(names, 3)}), which concerns {len(rows):,} of its "
                f"{pluralize(len(samples), 'image')}. If the same names mean the same people, the external results "
                "will look too good."
            )
        if parent.groups and not samples.groups:
            messages.append(
                "it names no groups, although its dataset does. Its intervals therefore count each image as a "
                "patient, and shared patients cannot be found."
            )
        if empty := [name for name, count in zip(self.listing.classes, samples.counts, strict=True) if not count]:
            messages.append(f"it has no images of these classes, which keep their ranks: {abbreviate_list(empty)}.")
        if len(parts := set(samples.parts or ())) > 1:
            messages.append(f"all its images are scored, whatever their part ({abbreviate_list(sorted(parts))}).")
        if self.dropped:
            rows_dropped = abbreviate_list((f"{where}: {reason}" for where, reason in self.dropped), 3, "; ")
            messages.append(f"{pluralize(len(self.dropped), 'row')} dropped ({rows_dropped}).")
        if (own_copies := find_copies(samples)).with_different_grades:
            messages.append(f"{own_copies.describe_grades()}.")
        if self.packed and is_nearly_black(self.packed):
            messages.append("its images are nearly black. They are read with the `bits` of its dataset.")
        return messages

    def stored(self, parent: Samples) -> StoredExternal:
        """Summarise the packed set for the plan that is stored with the sweep."""
        assert self.packed is not None
        return StoredExternal(
            fingerprint=self.packed.fingerprint,
            counts=self.samples.counts.tolist(),
            dropped=len(self.dropped),
            exclusions=count_reasons(self.dropped),
            shared_images=len(_shared_rows(self.samples.digests, parent.digests)),
            shared_groups=len(_shared_rows(self.samples.groups, parent.groups)),
            attributes=StoredAttributes.from_columns(self.listing.attributes),
        )


def _shared_rows(names: list[str] | None, parents_names: list[str] | None) -> list[int]:
    """Return the rows whose digest or group the parent has too. Case is ignored, because only some formats keep it."""
    known = {name.casefold() for name in parents_names or ()}
    return [row for row, name in enumerate(names or ()) if name.casefold() in known]
