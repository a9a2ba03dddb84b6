"""Calculate all the clinical evidence for every cell on every test set, reading one cell's answers at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.clinical import mistakes, ranges, referral, reliability, subgroups
from analysis.clinical.fitting import (
    MIN_PATIENTS_FOR_CROSS_FITTING,
    Advice,
    Cases,
    advise,
    cases_of_cell,
    images_needed,
)
from analysis.clinical.pooled import Pooled
from analysis.errors import InputError, abbreviate_list, describe_unknown
from analysis.scoring.metrics import parse_cut_metric
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import keys_of, patients_of
from analysis.stats.evidence import Evidence, MeasuredPart
from analysis.studies.attributes import Attribute, require_attributes
from analysis.studies.options import Targets
from analysis.studies.parts import Part, name_test_set
from analysis.tables.cells import normalize_name

COLUMNS_OF_TABLES = {
    "referral": referral.COLUMNS,
    "calibration": reliability.COLUMNS,
    "ranges": ranges.RANGE_COLUMNS,
    "deferral": ranges.DEFERRAL_COLUMNS,
    "subgroups": subgroups.COLUMNS,
    "worst_errors": mistakes.ERROR_COLUMNS,
    "suspect_labels": mistakes.SUSPECT_COLUMNS,
}
COUNT_COLUMNS = ("images", "groups", "hits", "out_of")
MAX_CUTS_DRAWN = 4


class Cell(NamedTuple):
    """One architecture and method, on one test set."""

    dataset: str
    architecture: str
    part: str
    method: str

    @property
    def test_set(self) -> str:
        return name_test_set(self.dataset, self.part)


@dataclass(frozen=True)
class Request:
    targets: Targets = field(default_factory=Targets)
    attributes: Sequence[Attribute] = ()
    metrics: Sequence[str] = ()  # for the subgroups
    alpha: float = 0.05


@dataclass
class Curves:
    """What the figures need of one cell, besides the tables."""

    confusion: np.ndarray
    n_runs: int
    cuts: list[int] = field(default_factory=list)  # the ranks for which `reliability` has points
    reliability: dict[str, np.ndarray] = field(default_factory=dict)
    roc: np.ndarray | None = None
    decision: np.ndarray | None = None


class Findings:
    """The tables, by the names of their files, and everything else that was found. `classes` is keyed by dataset."""

    def __init__(self, evidence: Sequence[Evidence], classes: Mapping[str, Sequence[str]], request: Request) -> None:
        self.request, self.classes = request, classes
        self.curves: dict[Cell, Curves] = {}
        self.advice_columns: dict[Part, dict[str, np.ndarray]] = {}  # to add to each part's predictions
        self.cross_fitted: set[Cell] = set()
        self.pooled: set[Cell] = set()  # those with a threshold that needed the validation answers of several runs
        self._rows: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._caveats: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._subgroups_of: dict[tuple[str, str, str], dict[str, str]] = {}
        self._attributes_met: set[str] = set()
        datasets = list(dict.fromkeys(each.dataset for each in evidence))
        self.referral_ranks = require_referral_ranks(request.targets, {name: classes[name] for name in datasets})
        for test_set in evidence:
            self._add_test_set(test_set)
        require_attributes(request.attributes, self._attributes_met)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            name: pd.DataFrame(self._rows[name], columns=[*Cell._fields, *columns])
            for name, columns in COLUMNS_OF_TABLES.items()
        }
        tables["suspect_labels"] = tables["suspect_labels"].drop(columns="method")
        return {
            name: table.astype({column: "Int64" for column in COUNT_COLUMNS if column in table})
            for name, table in tables.items()
        }

    def notes(self, topic: str | None = None) -> list[str]:
        """Return the sentences that say what is missing or unsure, in one of the tables or in all."""
        return [
            sentence.replace("{}", abbreviate_list(names, 8, "; "), 1)
            for (own_topic, sentence), names in self._caveats.items()
            if topic in (None, own_topic)
        ]

    def _note(self, topic: str, sentence: str, names: Iterable[str]) -> None:
        """Record that a sentence holds for these names, which take the place of its {}."""
        for name in names:
            self._caveats[topic, sentence][name] = None

    def _add_test_set(self, evidence: Evidence) -> None:
        runs_of: defaultdict[Cell, list[MeasuredPart]] = defaultdict(list)
        for run in evidence.runs:
            runs_of[Cell(evidence.dataset, run.source.architecture, evidence.part, run.source.method)].append(run)
        if self.request.targets.refer_from is not None and self.referral_ranks[evidence.dataset] is None:
            self._note("referral", "There is no referral for {}, whose classes lack that grade.", [evidence.dataset])
        all_keys = np.unique(
            np.concatenate([run.images for run in {run.source.split: run for run in evidence.runs}.values()])
        )
        typical = [self._add_cell(cell, runs, evidence, all_keys) for cell, runs in runs_of.items()]
        if usable := [errors for errors in typical if errors is not None]:
            every_cell = Cell(evidence.dataset, "", evidence.part, "")
            suspects = mistakes.suspect_labels(usable, self.classes[evidence.dataset])
            self._add("suspect_labels", every_cell, suspects.itertuples(index=False))

    def _add(self, table: str, cell: Cell, rows: Iterable[tuple[object, ...]]) -> None:
        self._rows[table] += [(*cell, *row) for row in rows]

    def _add_cell(
        self, cell: Cell, runs: list[MeasuredPart], evidence: Evidence, all_keys: np.ndarray
    ) -> pd.DataFrame | None:
        """Add a cell's rows to the tables. Return its typical errors, unless it gave every image the same class.

        `all_keys` are those of the test set's images, in order. An image's place there numbers it if it has no row.
        """
        parts, classes = [run.source.load() for run in runs], self.classes[cell.dataset]
        graded, ids = (joined := Predictions.joined(parts)), joined.ids
        pooled = Pooled(
            evidence.design,
            float(np.mean([run.values.get("qwk", np.nan) for run in runs])),
            self.request.alpha,
            evidence.knows_patients,
            np.repeat(np.arange(len(parts)), [len(part.ids) for part in parts]),
            pd.factorize(np.concatenate(list(map(patients_of, parts))))[0],
            pd.factorize(keys_of(ids))[0],
        )
        self.curves[cell] = Curves(graded.confusion, len(runs))
        advice = self._advise(cell, [run.source for run in runs], parts)
        if graded.has_probabilities:
            self._add_calibration(cell, pooled, graded, advice)
        if (rank := self.referral_ranks[cell.dataset]) is not None:
            self._add_referral(cell, pooled, graded, advice, rank)
        self._add_subgroups(cell, pooled, graded, parts)
        numbers = [np.searchsorted(all_keys, keys_of(part.ids)) if part.rows is None else part.rows for part in parts]
        typical = mistakes.typical_errors(pooled, graded, np.concatenate(numbers))
        self._add("worst_errors", cell, mistakes.worst_errors(typical, classes).itertuples(index=False))
        return None if graded.has_collapsed else mistakes.suspicious_errors(typical, len(classes))

    def _advise(self, cell: Cell, sources: list[Part], parts: list[Predictions]) -> Advice | None:
        if not parts[0].has_probabilities:
            sentence = (
                "These methods give no probabilities, so they have no calibration, ranges, AUC for referral or "
                "threshold for a sensitivity: {}."
            )
            self._note("calibration", sentence, [cell.method])
            return None
        rank, pieces = self.referral_ranks[cell.dataset], []

        @cache
        def cell_cases() -> Cases | None:
            validation_parts = (source.load_validation() for source in sources if source.load_validation)
            return None if rank is None else cases_of_cell(validation_parts, rank)

        for source, images in zip(sources, parts, strict=True):
            advice = advise(source, images, self.request.targets, rank, cell_cases)
            if advice is None:
                sentence = (
                    f"Nothing was fitted for {{}}, which has no validation images and fewer than "
                    f"{MIN_PATIENTS_FOR_CROSS_FITTING} patients in a run."
                )
                self._note("calibration", sentence, [cell.test_set])
                return None
            pieces.append(advice)
        for source, advice in zip(sources, pieces, strict=True):
            columns = {"grade_low": advice.low.astype(np.uint8), "grade_high": advice.high.astype(np.uint8)}
            if rank is not None:
                columns |= {"referral_probability": advice.risk, "refer": advice.refer.astype(np.float32)}
            self.advice_columns[source] = columns
        if (joined := Advice.joined(pieces)).is_cross_fitted:
            self.cross_fitted.add(cell)
            if cell.test_set != cell.dataset:
                sentence = (
                    "The thresholds and ranges for {} were cross-fitted on that set itself, so they do not show how "
                    "those from another source would carry over."
                )
                self._note("calibration", sentence, [cell.test_set])
        return joined

    def _add_calibration(self, cell: Cell, pooled: Pooled, graded: Predictions, advice: Advice | None) -> None:
        classes, curves = self.classes[cell.dataset], self.curves[cell]
        self._add("calibration", cell, reliability.calibration_rows(pooled, graded, advice, classes))
        cuts = np.arange(1, len(classes))
        curves.cuts = [int(piece[len(piece) // 2]) for piece in np.array_split(cuts, min(len(cuts), MAX_CUTS_DRAWN))]
        curves.reliability = reliability.reliability_points(graded, advice, curves.cuts)
        if advice is None:
            return
        self._add("ranges", cell, rows := list(ranges.range_rows(pooled, graded, advice, classes)))
        self._add("deferral", cell, ranges.deferral_rows(pooled, graded, advice))
        target = advice.calibrations[0].coverage
        sentence = (
            f"Some grades have too few images to calibrate their ranges one by one, which takes "
            f"{images_needed(target)} for a coverage of {target:g}: {{}}. They borrow from the other grades, and may "
            f"be covered less often."
        )
        self._note("ranges", sentence, (f"grade {row[0]} of {cell.test_set}" for row in rows if row[-1]))

    def _add_referral(self, cell: Cell, pooled: Pooled, graded: Predictions, advice: Advice | None, rank: int) -> None:
        targets, curves = self.request.targets, self.curves[cell]
        self._add("referral", cell, referral.referral_rows(pooled, graded, advice, rank, targets))
        if np.ptp((graded.labels >= rank).astype(int)) == 0:
            sentence = "All the images of {} are on one side of the grade for referral, so some figures have no value."
            self._note("referral", sentence, [cell.test_set])
        if graded.has_probabilities:
            curves.roc = referral.roc_points(pooled, graded, rank)
        if advice is None:
            return
        curves.decision = referral.decision_curves(graded, advice, rank)
        if np.isnan(advice.cut_off).any():
            sentence = (
                f"There is no threshold for {{}}. A sensitivity of {targets.sensitivity:g} needs "
                f"{images_needed(targets.sensitivity)} patients who should be referred, besides those who are scored, "
                "and some runs had fewer. Give them more validation images, or lower --sensitivity."
            )
            self._note("referral", sentence, [cell.test_set])
        elif any(calibration.is_pooled for calibration in advice.calibrations):
            self.pooled.add(cell)

    def _add_subgroups(self, cell: Cell, pooled: Pooled, graded: Predictions, parts: list[Predictions]) -> None:
        self._attributes_met |= parts[0].attributes.keys()
        column_of = {normalize_name(name): name for name in parts[0].attributes}
        metrics = [metric for metric in self.request.metrics if not parse_cut_metric(metric)]
        if (rank := self.referral_ranks[cell.dataset]) is not None:
            metrics += [f"sensitivity_from_{rank}", f"specificity_from_{rank}"]
        for attribute in self.request.attributes:
            if (name := column_of.get(normalize_name(attribute.name))) is None:
                self._note("subgroups", "There are no subgroups for {}.", [f"{attribute.name} in {cell.test_set}"])
                continue
            codes, distinct = pd.factorize(np.concatenate([np.asarray(p.attributes[name], object) for p in parts]))
            # All cells share the first one's subgroups, unless that cell lacks some runs and so some values.
            known = self._subgroups_of.get(key := (cell.dataset, cell.part, name), {})
            if not known.keys() >= set(distinct):
                known = self._subgroups_of[key] = attribute.subgroups(distinct[codes])
            of_distinct = pd.Categorical([known[value] for value in distinct], list(dict.fromkeys(known.values())))
            self._add(
                "subgroups",
                cell,
                rows := list(subgroups.subgroup_rows(pooled, graded, name, of_distinct[codes], metrics)),
            )
            sentence = "Kappa, the AUC and the rank correlation have no value for {}, whose images all have one grade."
            self._note("subgroups", sentence, (f"{name} {row[2]}" for row in rows if row[-1] == subgroups.ONE_GRADE))


def require_referral_ranks(targets: Targets, classes: Mapping[str, Sequence[str]]) -> dict[str, int | None]:
    """Return the rank from which each dataset refers. Raise InputError if a grade is named that no dataset has."""
    ranks = {dataset: targets.referral_rank(names) for dataset, names in classes.items()}
    if targets.refer_from is not None and all(rank is None for rank in ranks.values()):
        known = dict.fromkeys(name for names in classes.values() for name in names)
        raise InputError(f"--refer-from: {describe_unknown('grade', targets.refer_from, known)}")
    return ranks
