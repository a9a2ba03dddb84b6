"""Work out what each test set says about new patients: every level's score, and the difference between every pair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from analysis.scoring.metrics import find_metric, score_confusion
from analysis.stats.estimate import Estimate, training_sample_factor
from analysis.stats.evidence import Evidence
from analysis.stats.paired import holm
from analysis.studies.design import MIN_HOLDOUTS, MIN_TRAININGS, Design
from analysis.studies.focus import Focus
from analysis.studies.parts import TEST_PART, is_external, name_test_set
from analysis.studies.study import FACTORS, Study
from analysis.wording.findings import Finding

SCORE_COLUMNS = ["value", "low", "high", "images", "groups"]
PAIR_COLUMNS = ["a", "b", "difference", "standard_error", "df", "low", "high", "p", "p_holm"]
# `obstacle` is a `Finding` that says why a pair has no test. It is "" if the pair has one.
ALL_PAIR_COLUMNS = [*PAIR_COLUMNS, "splits", "obstacle", "family"]
NO_FAMILY = "none"


@dataclass(frozen=True)
class Conclusion:
    """What one part of one dataset says about one metric."""

    dataset: str  # empty if the results do not tell datasets apart
    part: str
    design: Design
    n_splits: int
    from_patients: bool  # If not, only each run's score is known, and the corrected t-test is used.
    names_patients: bool
    scores: pd.DataFrame  # SCORE_COLUMNS, indexed by the level, best first
    pairs: pd.DataFrame  # ALL_PAIR_COLUMNS
    cells: pd.DataFrame  # the metric for each combination of the factors, or for each run
    trained_once: Sequence[str] = ()  # the levels whose interval rests on one split, and so on one training

    @property
    def is_external(self) -> bool:
        return is_external(self.part)

    @property
    def title(self) -> str:
        return name_test_set(self.dataset, self.part)

    @property
    def has_test(self) -> bool:
        return bool(self.pairs.p.notna().any())


def names_patients(study: Study, evidence: Evidence) -> bool:
    """Return whether the images were grouped into patients, and not merely into the copies of one image."""
    dataset = study.datasets.get(evidence.dataset)
    is_ungrouped = dataset is not None and not is_external(evidence.part) and dataset.group_leak is None
    return evidence.groups_images and not is_ungrouped


def estimates_table(
    evidence: Sequence[Evidence], metric: str, alpha: float, varied: Sequence[str] = ()
) -> pd.DataFrame:
    """Return each cell's score on each part, with its interval. Each key of `vary` gets a column."""
    rows = [
        (each.dataset, *cell, each.part, *_score_row(estimate, each, metric, alpha))
        for each in evidence
        for cell, estimate in each.cell_scores(metric, varied).items()
    ]
    return pd.DataFrame(rows, columns=[*FACTORS, *varied, "part", *SCORE_COLUMNS]).astype({"groups": "Int64"})


def from_patients(study: Study, metric: str, evidence: Evidence, estimates: pd.DataFrame) -> Conclusion:
    """Draw the conclusion from the runs' answers for single images. `estimates` is from `estimates_table`."""
    by_level = evidence.level_scores(metric, study.compare)
    rows = {level: _score_row(estimate, evidence, metric, study.alpha) for level, estimate in by_level.items()}
    scores = pd.DataFrame.from_dict(rows, orient="index", columns=SCORE_COLUMNS)
    cells = estimates[(estimates.dataset == evidence.dataset) & (estimates.part == evidence.part)]
    return Conclusion(
        dataset=evidence.dataset,
        part=evidence.part,
        design=evidence.design,
        n_splits=evidence.n_splits,
        from_patients=True,
        names_patients=names_patients(study, evidence),
        scores=scores.sort_values("value", ascending=study.sign(metric) < 0, kind="stable"),
        pairs=tested_on_patients(study, evidence, evidence.differences(metric, study.compare)),
        cells=cells.rename(columns={"value": metric}),
        trained_once=[level for level, estimate in by_level.items() if estimate.n_splits == 1],
    )


def tested_on_patients(study: Study, evidence: Evidence, pairs: Mapping[tuple[str, str], Estimate]) -> pd.DataFrame:
    rows = [
        (*pair, each.value, each.standard_error, each.df, each.n_splits, find_obstacle(study, evidence, each))
        for pair, each in pairs.items()
    ]
    return _tested(rows, study.alpha)


def from_runs(study: Study, dataset: str, means: pd.Series, paired: pd.DataFrame | None) -> Conclusion:
    """Draw the conclusion from the runs' scores alone. `means` is best first, and `paired` holds the corrected t-tests.

    On resampled splits that test finds false differences too often, so its variance is multiplied by the same factor
    as that of the patient-level test.
    """
    runs, are_seeds = study.by_dataset()[dataset], study.repeats_are_seeds
    needed = MIN_TRAININGS if are_seeds else MIN_HOLDOUTS
    kappas, pairs = _mean_kappas(study, runs), []
    for pair in [] if paired is None else paired.itertuples():
        kappa = (kappas.get(pair.a, np.nan) + kappas.get(pair.b, np.nan)) / 2
        factor = 1 if are_seeds else training_sample_factor(kappa)
        obstacle = Finding("no_variation") if np.isnan(pair.standard_error) else ""
        if pair.splits < needed:
            obstacle = Finding("too_few_shared_splits", needed=needed, found=pair.splits, are_seeds=are_seeds)
        error = pair.standard_error * np.sqrt(factor)
        pairs.append((pair.a, pair.b, pair.difference, error, pair.splits - 1, pair.splits, obstacle))
    return Conclusion(
        dataset=dataset,
        part="validation" if study.scored_on_validation else TEST_PART,
        design="fixed" if are_seeds else "holdouts",
        n_splits=runs[study.split].nunique() if study.split else 0,
        from_patients=False,
        names_patients=False,
        scores=means.to_frame("value").reindex(columns=SCORE_COLUMNS),
        pairs=_tested(pairs, study.alpha),
        cells=runs,
    )


def adjust_together(conclusions: list[Conclusion], focus: Focus | None = None) -> list[Conclusion]:
    """Fill in `family` and `p_holm`. A family spans all test sets, because the report makes claims on all of them."""
    families = [[_family_of({a, b}, focus) for a, b in each.pairs[["a", "b"]].to_numpy()] for each in conclusions]
    p, family = np.concatenate([each.pairs.p.to_numpy(dtype=float) for each in conclusions]), np.concatenate(families)
    adjusted = np.full(len(p), np.nan)
    for name in set(family) - {NO_FAMILY}:
        adjusted[family == name] = holm(p[family == name])
    pieces = np.split(adjusted, np.cumsum([len(each.pairs) for each in conclusions])[:-1])
    return [
        replace(each, pairs=each.pairs.assign(p_holm=piece, family=own))
        for each, piece, own in zip(conclusions, pieces, families, strict=True)
    ]


def _family_of(pair: set[str], focus: Focus | None) -> str:
    """Name the pairs together with which this one is adjusted.

    A focus that was planned has one family against the other methods, and one against its own variants. The remaining
    pairs are in none. They get no adjusted p-value, and so no claim can rest on them.
    """
    if focus is None or not focus.is_planned:
        return "all"
    if focus.name not in pair:
        return NO_FAMILY
    return "focus" if pair.isdisjoint(focus.variants) else "ablation"


def pairs_involving(level: str, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs that include `level`, indexed by the other level.

    Pairs are reversed where needed, so that `level` is always `a` and each difference is `level` minus the other.
    """
    return pd.concat([pairs[pairs.a == level], reversed_pairs(pairs[pairs.b == level])]).set_index("b")


def in_order(pairs: pd.DataFrame, ranking: list[str]) -> pd.DataFrame:
    """Reverse each pair whose `a` comes after its `b` in the ranking, and sort the pairs by the ranking."""
    place = {level: position for position, level in enumerate(ranking)}

    def places(table: pd.DataFrame, column: str) -> np.ndarray:
        return np.array([place.get(level, np.nan) for level in table[column].tolist()])  # NaN is sorted last.

    if (is_backwards := places(pairs, "a") > places(pairs, "b")).any():
        pairs = pd.concat([pairs[~is_backwards], reversed_pairs(pairs[is_backwards])])
    return pairs.iloc[np.lexsort((places(pairs, "b"), places(pairs, "a")))]


def reversed_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    opposites = {"a": "b", "low": "high", "p_better": "p_worse"}
    turned = pairs.rename(columns=opposites | {second: first for first, second in opposites.items()})
    turned[["difference", "low", "high"]] *= -1
    return turned


def find_obstacle(study: Study, evidence: Evidence, difference: Estimate) -> Finding | str:
    if not evidence.knows_patients:
        return Finding("patients_lost")
    # A sweep leaks only if its file asks for that. In another program's table, a leak is most likely a mistake.
    if not study.training and (leaks := study.leaks.get((evidence.dataset, evidence.part))):
        return Finding("leaks", leaks=leaks)
    if difference.n_patients == 1:
        return Finding("only_one_patient")
    if difference.shortfall:
        return difference.shortfall
    if np.isnan(difference.between_patients):
        return Finding("too_few_patients")
    return Finding("no_variation") if np.isnan(difference.standard_error) else ""


def _score_row(estimate: Estimate, evidence: Evidence, metric: str, alpha: float) -> tuple[object, ...]:
    n_groups = estimate.n_patients if evidence.knows_patients else None
    built_in, interval = find_metric(metric), estimate.interval(alpha)
    return estimate.value, *(built_in.clip(interval) if built_in else interval), estimate.n_images, n_groups


def _tested(rows: list[tuple], alpha: float) -> pd.DataFrame:
    """Add an interval and a p-value to each pair. A pair with an obstacle keeps only its difference."""
    pairs = pd.DataFrame(rows, columns=["a", "b", "difference", "standard_error", "df", "splits", "obstacle"])
    difference, error, df = pairs[["difference", "standard_error", "df"]].to_numpy(dtype=float).T
    error, df = (np.where(pairs.obstacle == "", values, np.nan) for values in (error, df))
    half_width, p = special.stdtrit(df, 1 - alpha / 2) * error, 2 * special.stdtr(df, -abs(difference) / error)
    tested = pairs.assign(standard_error=error, df=df, low=difference - half_width, high=difference + half_width, p=p)
    return tested.reindex(columns=ALL_PAIR_COLUMNS)


def _mean_kappas(study: Study, runs: pd.DataFrame) -> Mapping[str, float]:
    """Return each level's mean kappa, which is NaN without confusion matrices.

    A column of scores is never taken for kappa, because its name would then change the p-values.
    """
    confusions = (study.details[row].confusion if row in study.details else None for row in runs.index)
    kappas = pd.Series(
        [np.nan if each is None else score_confusion(["qwk"], each)["qwk"] for each in confusions], runs.index
    )
    return kappas.groupby(runs[study.compare]).mean().to_dict()
