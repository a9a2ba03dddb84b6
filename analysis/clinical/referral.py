"""Judge a method by whom it refers: those whose grade it takes to be at or above a chosen one."""

from collections.abc import Iterator

import numpy as np

from analysis.clinical.fitting import Advice
from analysis.clinical.pooled import Figure, Pooled
from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import Predictions
from analysis.studies.options import Targets

COLUMNS = ["unit", "threshold", "measure", *Figure._fields, "refer_from", "cut_off"]
RULE = "rule"  # In the column `threshold`, this stands for the method's own decision rule.
FALSE_ALARM_RATES = np.linspace(0, 1, 201)
RISKS = np.linspace(0.01, 0.6, 60)


def referral_rows(
    pooled: Pooled, predictions: Predictions, advice: Advice | None, rank: int, targets: Targets
) -> Iterator[tuple[object, ...]]:
    """Yield the figures for single images, and then those for patients, each of whom counts as their worst image."""
    for unit in ("image", "group") if pooled.knows_patients else ("image",):
        by_patient = unit == "group"
        cases = pooled.take(pooled.row_of_each_patient) if by_patient else pooled

        def worst(values: np.ndarray, by_patient: bool = by_patient) -> np.ndarray:
            return _largest_of_each_patient(pooled, values) if by_patient else values

        needs_referral = worst(predictions.labels) >= rank
        figures = {RULE: dict(_measures(cases, needs_referral, worst(predictions.predicted) >= rank, targets))}
        if predictions.has_probabilities:
            figures[RULE] = {"auc": _auc(cases, needs_referral, worst(_risk(predictions, rank)))} | figures[RULE]
        if advice is not None and np.isfinite(advice.refer).all():
            is_referred = worst(advice.refer == 1)
            figures[f"{targets.sensitivity:g}"] = dict(_measures(cases, needs_referral, is_referred, targets))
        for threshold, by_measure in figures.items():
            cut_off = np.nan if threshold == RULE or advice is None else advice.cut_off.mean()
            for measure, figure in by_measure.items():
                counted = figure._replace(images=None) if by_patient else figure
                yield unit, threshold, measure, *counted, targets.refer_from, cut_off


def _measures(
    cases: Pooled, needs_referral: np.ndarray, is_referred: np.ndarray, targets: Targets
) -> Iterator[tuple[str, Figure]]:
    is_right = needs_referral == is_referred
    among = {"sensitivity": needs_referral, "specificity": ~needs_referral, "ppv": is_referred, "npv": ~is_referred}
    for measure, rows in among.items():
        yield measure, cases.take(rows).share(is_right[rows])
    benefits = _benefits(needs_referral, targets.referral_risk)
    yield "net_benefit", cases.mean(benefits * is_referred, lower_is_better=False)
    yield "net_benefit_of_referring_all", cases.mean(benefits)


def _benefits(needs_referral: np.ndarray, risk: float) -> np.ndarray:
    """Return what referring each case is worth. A needless referral costs the odds of the risk that just merits one."""
    return np.where(needs_referral, 1, -risk / (1 - risk))


def _auc(cases: Pooled, needs_referral: np.ndarray, risk: np.ndarray) -> Figure:
    """Average the splits' own AUCs, since two networks' probabilities need not be comparable."""
    if not (splits := list(_splits_with_both_kinds(cases, needs_referral))):
        return cases.counts
    values, influences = [], []
    for rows in splits:
        two_classes = Predictions.given(
            needs_referral[rows], needs_referral[rows], 2, np.column_stack([-risk[rows], risk[rows]])
        )
        value, influence = cases.take(rows).by_formula(METRICS["auc"], two_classes)
        values.append(value)
        influences.append(influence / len(splits))
    used = cases.take(np.concatenate(splits))  # Its patients are numbered in the same order as the influences.
    return used.figure(float(np.mean(values)), np.concatenate(influences), False, np.array(values)).clipped(0, 1)


def roc_points(pooled: Pooled, predictions: Predictions, rank: int) -> np.ndarray | None:
    """Return the splits' mean sensitivity for single images at each of FALSE_ALARM_RATES."""
    from sklearn.metrics import roc_curve  # It is slow to import, and most reports have no referral.

    needs_referral, risk = predictions.labels >= rank, _risk(predictions, rank)
    curves = [
        np.interp(FALSE_ALARM_RATES, *roc_curve(needs_referral[rows], risk[rows])[:2])
        for rows in _splits_with_both_kinds(pooled, needs_referral)
    ]
    return np.mean(curves, axis=0) if curves else None


def decision_curves(predictions: Predictions, advice: Advice, rank: int) -> np.ndarray:
    """Return the net benefit at each of RISKS: of referring the images that reach it, and of referring all."""
    needs_referral = predictions.labels >= rank
    found, needless = (
        np.array([len(risks) - np.searchsorted(risks, RISKS), np.full(len(RISKS), len(risks))])
        for risks in (np.sort(advice.risk[needs_referral]), np.sort(advice.risk[~needs_referral]))
    )
    return (found - needless * RISKS / (1 - RISKS)) / len(needs_referral)


def _risk(predictions: Predictions, rank: int) -> np.ndarray:
    return predictions.probabilities[:, rank:].sum(axis=1)


def _splits_with_both_kinds(cases: Pooled, needs_referral: np.ndarray) -> Iterator[np.ndarray]:
    rows_of_splits = (np.flatnonzero(cases.split == split) for split in np.unique(cases.split))
    return (rows for rows in rows_of_splits if 0 < needs_referral[rows].sum() < len(rows))


def _largest_of_each_patient(pooled: Pooled, values: np.ndarray) -> np.ndarray:
    largest = values[pooled.row_of_each_patient]
    np.maximum.at(largest, pooled.patient_split, values)
    return largest
