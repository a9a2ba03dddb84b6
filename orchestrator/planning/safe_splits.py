"""Draw a dataset's splits so that they neither leak nor lean, and find what a reader should know about them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from analysis.errors import abbreviate_list, pluralize
from orchestrator.sweep.split_settings import Splits
from trainables.data.inspection import leaked_share
from trainables.data.patients import find_patients
from trainables.data.samples import Samples
from trainables.data.splits.split import Split, Splitting
from trainables.data.splits.splitter import Splitter

# Holdouts lean if their mean class is further than this from the dataset's, in standard deviations of the classes.
MAX_LEAN = 0.1
HARMLESS_LEAN = 0.25  # in ranks. A test part of a few images leans this far through any rounding.
# Always this many are judged, so that raising `count` leaves the earlier splits as they were.
HOLDOUTS_JUDGED = Splits().count
IS_A_COPY = "it is a copy of a test or validation image"
SHARES_A_PATIENT = "its patient also has a test or validation image"
SHARES_AN_IMAGE = "it has an image in common with a test or validation case"


class SafeSplits:
    """The splits of one dataset of a sweep. Whatever needs them raises InputError if they cannot be made."""

    def __init__(self, samples: Samples, classes: list[str], settings: Splits) -> None:
        self._samples, self._classes, self._settings = samples, classes, settings

    def once_packed(self, packed: Samples) -> "SafeSplits":
        """Return the packed dataset's splits. They are drawn again only if packing has dropped or joined cases."""
        if packed.ids != self._samples.ids or (find_patients(packed) != find_patients(self._samples)).any():
            return SafeSplits(packed, self._classes, self._settings)
        self._samples = packed
        return self

    @cached_property
    def splitting(self) -> Splitting:
        """Return the sweep's settings, with any correction that this dataset needs."""
        plain = self._settings.as_splitting()
        if plain.official or self._samples.folds:
            splits = self._draw(plain, plain.folds or 1)
            if plain.grouped and self._leak(splits):
                return plain.model_copy(update={"drops_leaks": True})
        elif not plain.folds and self._leans_through_rounding(plain):
            return plain.model_copy(update={"rounds_evenly": True})
        return plain

    def splitting_for_tuning(self) -> Splitting:
        """Return the tuning runs' settings. With official parts and folds, they alone use the validation part."""
        chosen = self.splitting
        split = Splitter(self._samples, chosen, self._classes).for_tuning(0)
        if chosen.official and chosen.folds and chosen.grouped and self._leak([split]):
            chosen = chosen.model_copy(update={"drops_leaks": True})
            Splitter(self._samples, chosen, self._classes).for_tuning(0)  # Without its leaks it may be too small.
        return chosen

    @cached_property
    def drawn(self) -> list[Split]:
        return self._draw(self.splitting, self._settings.count)

    def drawn_for_tuning(self) -> list[Split]:
        """Return the split of each search. With an official split or a tuning part, one search serves all splits."""
        settings, splitter = self._settings, Splitter(self._samples, self.splitting_for_tuning(), self._classes)
        return list(map(splitter.for_tuning, range(1 if settings.official or settings.tuning_part else settings.count)))

    def count_repeated(self) -> int:
        """Count the splits that were meant to have a test part of their own, but have that of an earlier split."""
        return 0 if self._settings.official else len(self.drawn) - len({each.scored.tobytes() for each in self.drawn})

    def count_taken_out(self) -> dict[str, int]:
        """Count, for each reason, the cases that at least one split leaves out of all its parts."""
        if not self.splitting.drops_leaks:
            return {}
        samples = self._samples
        if_copy = SHARES_AN_IMAGE if samples.files else IS_A_COPY
        reasons: dict[int, str] = {}
        for split in self.drawn[: self._settings.folds or 1]:
            scored = np.concatenate([split.validation, split.test, self._kept_whole])
            rows = np.setdiff1d(np.arange(len(samples)), np.concatenate([split.train, scored]))
            for row, is_copy in zip(rows.tolist(), samples.take(rows).has_copy_in(samples.take(scored)), strict=True):
                reasons[row] = if_copy if is_copy else reasons.get(row, SHARES_A_PATIENT)
        return dict(Counter(reasons.values()).most_common())

    def cautions(self) -> list[str]:
        """Return what a reader of the results should know."""
        settings = self._settings
        if settings.official:
            return []
        messages = self._describe_gaps() if settings.folds else self._describe_lean()
        if self._samples.folds and settings.repeats > 1:
            messages.append(
                f"its own folds are the same in all {settings.repeats} repeats, which only train them from new seeds. "
                "They count as one repeat, which supports no claim about new patients"
                f"{' and never lets `settle: precision` stop early' if settings.settle == 'precision' else ''}. "
                "For such a claim, let ordsweep draw the folds."
            )
        return messages

    def findings(self) -> list[str]:
        """Describe for the terminal what the stored plan holds as counts for the report to state."""
        messages, count, unit = [], self._settings.count, self._samples.unit
        if taken_out := self.count_taken_out():
            images = pluralize(sum(taken_out.values()), unit)
            reasons = "; ".join(f"{reason}: {n_images:,}" for reason, n_images in taken_out.items())
            messages.append(f"{images} taken out of training ({reasons}).")
        if not self._settings.grouped and (leak := leaked_share(self._samples.groups, self.drawn)):
            messages.append(
                f"with `grouped: false`, {100 * leak:.3g}% of the scored {unit}s have a group, such as a patient, "
                "that is also trained on. The report states this leak."
            )
        if not self._samples.folds and (repeated := self.count_repeated()):
            messages.append(
                f"it has too few groups or {unit}s for {count} different splits. The number of different test parts "
                f"is only {count - repeated}."
            )
        return messages

    def _draw(self, splitting: Splitting, count: int) -> list[Split]:
        return list(map(Splitter(self._samples, splitting, self._classes).split, range(count)))

    @cached_property
    def _kept_whole(self) -> np.ndarray:
        """Return the rows of the official test part, scored or not, and of a validation part scored in its place."""
        parts = ["test"] if self._settings.test else ["test", "validation"]
        return np.flatnonzero([part in parts for part in self._samples.parts or ()] if self._settings.official else [])

    def _leak(self, splits: Iterable[Split]) -> bool:
        """Check whether any of these splits has a patient in two of its parts."""
        patient_of, whole = find_patients(self._samples), self._kept_whole
        for split in splits:
            parts = split.train, np.setdiff1d(split.validation, whole), np.union1d(split.test, whole)
            if np.bincount(np.concatenate([np.unique(patient_of[rows]) for rows in parts])).max() > 1:
                return True
        return False

    @property
    def _harmless_lean(self) -> float:
        return max(MAX_LEAN * self._samples.labels.std(), HARMLESS_LEAN)

    def _mean_scored_rank(self, holdouts: list[Split]) -> float:
        return float(np.mean([self._samples.labels[each.scored].mean() for each in holdouts]))

    def _leans_through_rounding(self, plain: Splitting) -> bool:
        def lean(n_holdouts: int, **changes: bool) -> float:
            holdouts = self._draw(plain.model_copy(update=changes), n_holdouts)
            return abs(self._mean_scored_rank(holdouts) - self._samples.labels.mean())

        # All holdouts of single images have the same class counts, so one of them shows what the rounding alone does.
        by_rounding = lean(1, grouped=False)
        if by_rounding <= self._harmless_lean / 2 or lean(1, grouped=False, rounds_evenly=True) >= by_rounding:
            return False
        joins_images = plain.grouped and find_patients(self._samples).max() + 1 < len(self._samples)
        return (lean(HOLDOUTS_JUDGED) if joins_images else by_rounding) > self._harmless_lean

    def _describe_lean(self) -> list[str]:
        """Say so if the scored images are of lower or higher classes than the dataset, which no rounding prevents."""
        scored, overall = self._mean_scored_rank(self.drawn), self._samples.labels.mean()
        if abs(scored - overall) <= self._harmless_lean:
            return []
        return [
            f"its {'test' if self._settings.test else 'validation'} parts have a mean rank of {scored:.1f}, against "
            f"{overall:.1f} in the whole dataset, because each must hold every class and whole groups. "
            f"Cross-validation tests every {self._samples.unit} equally often: `splits: {{folds: 5, repeats: 2}}`."
        ]

    def _describe_gaps(self) -> list[str]:
        """Warn if a fold lacks a class, as a dataset's own may, or any if few groups hold many classes."""
        labels = self._samples.labels
        absent = sorted({label for split in self.drawn for label in np.setdiff1d(labels, labels[split.test])})
        if not absent:
            return []
        classes = abbreviate_list(repr(self._classes[label]) for label in absent)
        return [
            f"some folds have no {self._samples.unit} of class {classes}. In "
            "those folds, a metric that looks at each class, such as `amae`, covers only the other classes."
        ]
