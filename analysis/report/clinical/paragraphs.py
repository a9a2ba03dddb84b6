"""Write a Methods and a Results paragraph from the facts of the study.

What ordsweep cannot know is left in brackets.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.clinical.fitting import CROSS_FITTING_FOLDS, HIGHEST_CUT_OFF
from analysis.clinical.referral import RULE
from analysis.errors import pluralize
from analysis.report.answer import describe_faulty_runs
from analysis.report.clinical.recipe import describe_preprocessing, describe_training
from analysis.report.data_health import describe_taken_out
from analysis.report.overview import Overview, TestSet
from analysis.report.patients.sentences import (
    averaged_factors,
    describe_limits,
    describe_tests,
    tied_for_first,
    with_leak,
)
from analysis.report.shared_rule import describe_shared_rule
from analysis.scoring.metrics import find_metric
from analysis.stats.conclusions import Conclusion
from analysis.stats.evidence import Evidence, needs_bootstrap
from analysis.studies.design import is_resampled
from analysis.studies.parts import WHOLE_DATASET, is_external
from analysis.studies.study import Study
from analysis.wording.numbers import format_estimate, format_interval, join_with_and

MAX_NAMES = 8
MAX_SUBGROUPS_IN_WORDS = 6
PART_NAMES = {"train": "training"}


def methods_paragraph(overview: Overview, data: pd.DataFrame) -> str:
    results, evidence = overview.study, list(overview.lead.evidence)
    sentences = [*_describe_data(results, data), "[Say where the images came from, and who graded them and how.]"]
    sentences += dict.fromkeys(_describe_design(results, each) for each in evidence)
    sentences += [*_describe_parts(results), *describe_taken_out(results), *describe_training(results)]
    sentences += [*_describe_statistics(overview), *_describe_fitting(overview)]
    if libraries := [
        f"{name} {'/'.join((results.training.versions if results.training else {})[name])}"
        for name in ("ordsweep", "torch", "timm")
        if name in (results.training.versions if results.training else {})
    ]:
        sentences.append(f"Training used {join_with_and(libraries)}.")
    return " ".join(sentences)


def results_paragraph(overview: Overview) -> str:
    lead, results = overview.lead, overview.study
    sentences: list[str] = []
    conclusions = {(each.dataset, each.part): each for each in lead.conclusions}
    for test_set in overview.drawn:
        own = list(_describe_scores(overview, test_set))
        if (conclusion := conclusions.get((test_set.dataset, test_set.part))) and len(conclusion.scores) > 1:
            own += _describe_comparison(overview, conclusion)
        own += [*_describe_choice(overview, test_set), _describe_grades(overview, test_set)]
        own += [*_describe_referral(overview, test_set), *_describe_ranges(overview, test_set)]
        own += _describe_subgroups(overview, test_set)
        sentences += with_leak(own, results.leak(test_set.dataset, test_set.part))
    if n_others := len(overview.test_sets) - len(overview.drawn):
        sentences.append(f"[The tables also have {pluralize(n_others, 'further test set')}.]")
    sentences += describe_faulty_runs(results)
    if (results.training.unfinished if results.training else None) is not None and len(
        results.training.unfinished if results.training else None
    ):
        sentences.append(
            f"These figures lack {pluralize(len(results.training.unfinished if results.training else None), 'planned trial')} that did not finish."
        )
    return " ".join([*sentences, *describe_limits(results, lead.conclusions)])


def _describe_data(results: Study, data: pd.DataFrame) -> Iterator[str]:
    for (dataset, part), rows in data[data.split.isna()].groupby(["dataset", "part"], sort=False):
        total, grades, stored = rows.iloc[-1], rows.iloc[:-1], results.datasets.get(dataset)
        external = is_external(part)
        if stored and part != WHOLE_DATASET and not external:
            continue
        names_patients = (
            stored.group_leak is not None if stored and not external else (rows.groups < total.images).any()
        )
        patients = f" of {pluralize(total.groups, 'patient')}" if names_patients and pd.notna(total.groups) else ""
        counts = [f"{row.grade}: {row.images:,}" for row in grades.itertuples()]
        subject = f"The external test set {part} of {dataset}" if external else f"The dataset {dataset}"
        yield (
            f"{subject} had {total.images:,} {'' if stored else 'scored '}images{patients}, in {len(grades)} ordered "
            + (f"grades ({'; '.join(counts)})." if len(counts) <= MAX_NAMES else "grades.")
        )
        if exclusions := results.exclusions.get((dataset, part)):
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in exclusions.items())
            yield f"A further {sum(exclusions.values()):,} had been excluded. [Summarise why: {reasons}.]"
        if stored and not external and stored.preprocessing:
            yield from describe_preprocessing(stored.preprocessing)


def _describe_design(results: Study, evidence: Evidence) -> str:
    n_splits, stored = evidence.n_splits, results.datasets.get(evidence.dataset)
    leak = results.leak(evidence.dataset, evidence.part)
    if is_external(evidence.part) and stored:
        graded = f"The networks of {evidence.dataset} also graded the external test set {evidence.part}"
        return f"{graded}, where {leak}." if leak else f"{graded}, on which nothing was trained or chosen."
    if (results.training and results.training.plan.folds) and evidence.design == "folds":
        repeats = (
            f", repeated {n_splits // (results.training and results.training.plan.folds)} times"
            if n_splits >= 2 * (results.training and results.training.plan.folds)
            else ""
        )
        design = f"Performance was estimated by {(results.training and results.training.plan.folds)}-fold cross-validation{repeats}"
    else:
        how_often = "once" if n_splits == 1 else f"{n_splits} times"
        # A sweep's splits share their test images only if the dataset's own split is kept.
        test_set = f"the dataset's official {evidence.part} set" if stored else f"one fixed {evidence.part} set"
        on_folds = (
            " (once for each fold of the other images)"
            if (results.training and results.training.plan.folds) == n_splits
            else ""
        )
        design = {
            "folds": f"Performance was estimated by cross-validation, with {n_splits} folds in all",
            "holdouts": f"Performance was estimated on {pluralize(n_splits, 'random split')}",
            "fixed": f"Each method was trained {how_often}{on_folds}, and scored on {test_set}",
            "one_model": f"Each model was scored once, on one {evidence.part} set",
        }[evidence.design]
    if len(results.runs.dataset.unique()) > 1:
        design = f"For {evidence.dataset}, {design[0].lower()}{design[1:]}"
    if leak:
        design = f"{design}; {leak}"
    if stored is None:
        return f"{design}."
    if stored.group_leak is None:
        return f"{design}; patients were not identified, so one patient's images may have been in several parts."
    return f"{design}." if leak else f"{design}, with no patient both scored and seen in training."


def _describe_parts(results: Study) -> Iterator[str]:
    for name, stored in results.datasets.items():
        sizes = {part: sum(counted.counts) for part, counted in stored.first_split.items()}
        if parts := [f"{size:,} in its {PART_NAMES.get(part, part)} part" for part, size in sizes.items() if size]:
            yield f"Of the images of {name}, the first split had {join_with_and(parts)}."


def _describe_statistics(overview: Overview) -> Iterator[str]:
    lead, results = overview.lead, overview.study
    designs = {each.design for each in lead.evidence if each.knows_patients}
    yield f"The primary measure was the {lead.title}."
    if has_intervals := lead.estimates.low.notna().any():
        how = "by a bootstrap" if needs_bootstrap(lead.metric) else "by leaving out one at a time"
        training = " and for chance in training" if any(each.n_splits > 1 for each in lead.evidence) else ""
        units = "patients" if overview.names_any_patients else "images"
        yield f"{results.confidence} confidence intervals allow for the sampling of {units} ({how}){training}."
    if has_intervals and any(map(is_resampled, designs)):
        yield "Their variance includes an allowance for the training sample, which was calibrated by simulation."
    for settling in (each for each in results.settlings if not each.replayed):
        yield (
            f"Up to {settling.looks[-1]} splits were planned, with a rule that stopped training when "
            + (
                "further repeats would hardly have narrowed the intervals. That rule did not look at significance."
                if settling.rule == "precision"
                else "Tukey's test had settled. The significance level was divided by the number of its checks."
            )
        )
    if any(each.has_test for each in lead.conclusions):
        yield (
            f"Pairs of {results.compare}s were compared by a t-test of their difference on the same images, with "
            "Holm's adjustment of p-values."
        )


def _describe_fitting(overview: Overview) -> Iterator[str]:
    findings = overview.clinical
    tables, targets = findings.tables, overview.study.options.targets
    if len(tables["referral"]):
        by_patient = ", and a patient counted as their worst image" if overview.names_any_patients else ""
        yield f"Grade {targets.refer_from} or higher needed referral{by_patient}."
    if any(each.n_splits > 1 for each in overview.lead.evidence):
        has_auc = (tables["referral"].measure == "auc").any()
        pooled = ["single grades", *(name for name in ("calibration", "ranges", "subgroups") if len(tables[name]))]
        if len(tables["referral"]):
            pooled.append("the rest of referral" if has_auc else "referral")
        yield f"The metrics{' and the AUC for referral' if has_auc else ''} are means over the splits."
        yield f"The figures on {join_with_and(pooled)} pool the answers of the splits."
    if len(tables["ranges"]):
        fitted = [
            "a temperature for the probabilities",
            f"conformal ranges of grades for a coverage of {targets.coverage:g} in each grade",
        ]
        if (tables["referral"].threshold != RULE).any():
            fitted.append(f"a threshold for a sensitivity of {targets.sensitivity:g}")
        yield f"We fitted {join_with_and(fitted)}, {where_fitted(overview)}."
        yield from describe_threshold(overview)


def describe_threshold(overview: Overview) -> Iterator[str]:
    """Say how a fitted threshold is used to refer, if there is one."""
    if not (overview.clinical.tables["referral"].threshold != RULE).any():
        return
    yield (
        "With the threshold, an image was referred if its predicted grade needed referral, or if its calibrated "
        f"probability of such a grade reached the threshold, which was at most {HIGHEST_CUT_OFF:g}."
    )
    if any(each.pools_cases for each in overview.clinical.cells.values()):
        yield (
            "Where a run's validation images had too few cases for a threshold, those of the method's other splits "
            "were added, without any patient on whom the run was scored."
        )


def where_fitted(overview: Overview) -> str:
    """Say on which images the temperatures, ranges and thresholds were fitted."""
    parts, n_cross_fitted = (
        overview.clinical.advice_columns,
        sum(each.is_cross_fitted for each in overview.clinical.cells.values()),
    )
    units = "patients" if overview.names_any_patients else "images"
    cross_fitted = f"by {CROSS_FITTING_FOLDS}-fold cross-fitting over the scored {units}"
    places = [cross_fitted] if n_cross_fitted else []
    if any(part.load_validation for part in parts):
        places.append("on each run's validation images")
    if any(part.calibration for part in parts):
        places.append("when the model was registered")
    return " or ".join(reversed(places))


def _in_words(row: Any, results: Study) -> str:
    interval = format_interval(row.low, row.high)
    return format_estimate(row.value, row.low, row.high) + (
        f" ({results.confidence} CI {interval})" if pd.notna(row.low) else ""
    )


def _scores_on(overview: Overview, test_set: TestSet) -> pd.DataFrame:
    """Return the estimates of the test set's cells, best first and indexed by the models' names."""
    estimates = overview.lead.estimates
    own = estimates[(estimates.dataset == test_set.dataset) & (estimates.part == test_set.part)]
    own = own.sort_values("value", ascending=overview.study.sign(overview.lead.metric) < 0, kind="stable")
    return own.set_axis([overview.name_of(row) for row in own.itertuples()])


def _describe_best(overview: Overview, scores: pd.DataFrame) -> str:
    """Return a clause that names the first of these rows, and any that tie with it, and gives its score."""
    leaders, title = tied_for_first(scores.value), overview.lead.title
    score = _in_words(scores.iloc[0], overview.study)
    if len(leaders) > 1:
        return f"{join_with_and(leaders)} shared the best {title}, which for {leaders[0]} was {score}"
    return (
        f"{leaders[0]} had the best {title}, {score}" if len(scores) > 1 else f"the {title} of {leaders[0]} was {score}"
    )


def _describe_scores(overview: Overview, test_set: TestSet) -> Iterator[str]:
    lead, scores = overview.lead, _scores_on(overview, test_set)
    if len(scores):
        best = scores.iloc[0]
        patients = f" of {pluralize(best.groups, 'patient')}" if overview.names_patients(test_set.best) else ""
        yield f"On {test_set.title} ({pluralize(best.images, 'image')}{patients}), {_describe_best(overview, scores)}."
    elif find_metric(lead.metric):
        reason = lead.why_no_value(test_set.dataset, test_set.part)
        yield f"On {test_set.title}, the {lead.title} had no value, because {reason}."


def _describe_comparison(overview: Overview, conclusion: Conclusion) -> Iterator[str]:
    """Give the tests. With several architectures they are of averages, so the best average has to come first."""
    lead, results = overview.lead, overview.study
    if averaged := averaged_factors(results, conclusion):
        yield f"Averaged over {averaged}, {_describe_best(overview, conclusion.scores)}."
    if len(conclusion.pairs):
        yield from describe_tests(
            results, lead.metric, conclusion, f"The {results.compare} {conclusion.scores.index[0]}"
        )
    yield from describe_shared_rule(lead, conclusion)


def _describe_choice(overview: Overview, test_set: TestSet) -> Iterator[str]:
    """Give the score of `register`'s default candidate, since the rest of the paragraph may be about another."""
    choice, scores = (
        (overview.study.training.to_register if overview.study.training else {}).get(test_set.dataset, ""),
        _scores_on(overview, test_set),
    )
    if isinstance(choice, str) or len(scores) < 2:
        return
    for row in scores[(scores.architecture == choice.architecture) & (scores.method == choice.method)].itertuples():
        sentence = f"The best candidate for use, judged on validation images, was {row.Index}"
        if row.Index != scores.index[0]:
            sentence += f", whose {overview.lead.title} here was {_in_words(row, overview.study)}"
        yield f"{sentence}."


def _describe_grades(overview: Overview, test_set: TestSet) -> str:
    """Give the sensitivity for each grade, because a high kappa can hide a grade that is seldom found."""
    confusion = overview.clinical.cells[test_set.best].confusion
    shares = {
        grade: confusion[rank, rank] / confusion[rank].sum()
        for rank, grade in enumerate(overview.classes(test_set.dataset))
        if confusion[rank].any()
    }
    subject = f"The share of each grade's images to which {overview.name_of(test_set.best)} gave exactly that grade"
    if len(shares) > MAX_NAMES:
        return f"{subject} ranged from {min(shares.values()):.0%} to {max(shares.values()):.0%}."
    return f"{subject} was {join_with_and([f'{share:.0%} for {grade}' for grade, share in shares.items()])}."


def _describe_referral(overview: Overview, test_set: TestSet) -> Iterator[str]:
    rows = overview.rows("referral", [test_set.best]).dropna(subset="value")
    names = {"auc": "an AUC", "sensitivity": "a sensitivity", "specificity": "a specificity"}
    units = {"image": "images", "group": "patients"} if overview.names_patients(test_set.best) else {"image": "images"}
    rows = rows[rows.measure.isin(names) & rows.unit.isin(units)]
    for (unit, threshold), own in rows.groupby(["unit", "threshold"], sort=False):
        figures = join_with_and(
            [f"{names[row.measure]} of {_in_words(row, overview.study)}" for row in own.itertuples()]
        )
        if threshold == RULE:
            grade, model = own.refer_from.iloc[0], own.model.iloc[0]
            by_grade = ", when the predicted grade decided" if unit == "image" else ""
            yield f"For referring {units[unit]} of grade {grade} or higher, {model} had {figures}{by_grade}."
        else:
            yield (
                f"Also referring {units[unit]} by a probability threshold, which aimed at a sensitivity of {threshold} "
                f"for images, gave {figures}."
            )


def _describe_ranges(overview: Overview, test_set: TestSet) -> Iterator[str]:
    if len(rows := overview.rows("ranges", [test_set.best])):
        yield (
            f"The ranges of {rows.model.iloc[0]} contained the true grade for {rows.coverage.min():.1%} to "
            f"{rows.coverage.max():.1%} of each grade's images, and spanned {rows.mean_width.min():.1f} to "
            f"{rows.mean_width.max():.1f} grades on average."
        )


def _describe_subgroups(overview: Overview, test_set: TestSet) -> Iterator[str]:
    rows = overview.rows("subgroups", [test_set.best])
    rows = rows[rows.metric == overview.subgroup_metric]
    for attribute, own in rows.dropna(subset="value").groupby("attribute", sort=False):
        shown = own if len(own) <= MAX_SUBGROUPS_IN_WORDS else own.sort_values("value").iloc[[0, -1]]
        figures = [
            f"{_in_words(row, overview.study)} for {row.subgroup} ({pluralize(row.images, 'image')})"
            for row in shown.itertuples()
        ]
        spread = f"was {join_with_and(figures)}" if shown is own else f"ranged from {' to '.join(figures)}"
        yield f"By {attribute}, the {overview.study.title(overview.subgroup_metric)} {spread}."
    if undefined := [f"{row.attribute} {row.subgroup}" for row in rows[rows.value.isna()].itertuples()]:
        title = overview.study.title(overview.subgroup_metric)
        yield f"The {title} was undefined for {join_with_and(undefined)}."
