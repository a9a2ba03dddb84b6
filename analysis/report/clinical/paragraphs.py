"""Write a Methods and a Results paragraph from the facts of the study.

What ordsweep cannot know is left in brackets.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.clinical.fitting import CROSS_FITTING_FOLDS
from analysis.clinical.referral import RULE
from analysis.errors import pluralize
from analysis.patients.design import is_resampled
from analysis.patients.evidence import Evidence
from analysis.patients.formulas import BOOTSTRAP_FORMULAS
from analysis.patients.scored_parts import WHOLE_DATASET, is_external
from analysis.report.clinical.overview import Overview, TestSet
from analysis.report.numbers import format_estimate, format_interval, join_with_and
from analysis.report.patients.sentences import describe_limits, describe_tests
from analysis.results.results import Results

MAX_NAMES = 8
MAX_SUBGROUPS_IN_WORDS = 6
PART_NAMES = {"train": "training"}


def methods_paragraph(overview: Overview, data: pd.DataFrame) -> str:
    results, evidence = overview.results, list(overview.lead.evidence)
    sentences = [*_describe_data(results, data), "[Say where the images came from, and who graded them and how.]"]
    sentences += dict.fromkeys(_describe_design(results, each) for each in evidence)
    sentences += [*_describe_parts(results), *_describe_training(results)]
    sentences += [*_describe_statistics(overview), *_describe_fitting(overview)]
    if libraries := [
        f"{name} {'/'.join(results.versions[name])}"
        for name in ("ordsweep", "torch", "timm")
        if name in results.versions
    ]:
        sentences.append(f"Training used {join_with_and(libraries)}.")
    return " ".join(sentences)


def results_paragraph(overview: Overview) -> str:
    lead, results = overview.lead, overview.results
    sentences: list[str] = []
    conclusions = {(each.dataset, each.part): each for each in lead.conclusions}
    for test_set in overview.drawn:
        sentences += _describe_scores(overview, test_set)
        conclusion = conclusions.get((test_set.dataset, test_set.part))
        if conclusion is not None and len(conclusion.pairs) and len(conclusion.scores):
            sentences += describe_tests(
                results, lead.metric, conclusion, f"The {results.compare} {conclusion.scores.index[0]}"
            )
        sentences += [_describe_grades(overview, test_set), *_describe_referral(overview, test_set)]
        sentences += [*_describe_ranges(overview, test_set), *_describe_subgroups(overview, test_set)]
    if n_others := len(overview.test_sets) - len(overview.drawn):
        sentences.append(f"[The tables also have {pluralize(n_others, 'further test set')}.]")
    if n_collapsed := int(results.runs.collapsed.sum()):
        sentences.append(
            f"These figures include {pluralize(n_collapsed, 'run')} that predicted one grade for every image."
        )
    if results.unfinished is not None and len(results.unfinished):
        sentences.append(
            f"These figures lack {pluralize(len(results.unfinished), 'planned trial')} that did not finish."
        )
    return " ".join([*sentences, *describe_limits(results, lead.conclusions)])


def _describe_data(results: Results, data: pd.DataFrame) -> Iterator[str]:
    for (dataset, part), rows in data[data.split.isna()].groupby(["dataset", "part"], sort=False):
        total, grades, stored = rows.iloc[-1], rows.iloc[:-1], results.datasets.get(dataset)
        external = is_external(part)
        if stored and part != WHOLE_DATASET and not external:
            continue
        names_patients = (
            stored.group_leak is not None if stored and not external else (rows.groups < total.images).any()
        )
        patients = f" of {total.groups:,} patients" if names_patients and pd.notna(total.groups) else ""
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
            cropped = "cropped to the fundus and " if stored.preprocessing.get("fundus", "none") != "none" else ""
            height, width = stored.preprocessing["height"], stored.preprocessing["width"]
            yield f"Its images were {cropped}resized to {height} x {width} pixels."


def _describe_design(results: Results, evidence: Evidence) -> str:
    n_splits, stored = evidence.n_splits, results.datasets.get(evidence.dataset)
    if is_external(evidence.part) and stored:
        return "Every network also graded the external test sets, on which nothing was trained or chosen."
    if results.folds and evidence.design == "folds":
        repeats = f", repeated {n_splits // results.folds} times" if n_splits >= 2 * results.folds else ""
        design = f"Performance was estimated by {results.folds}-fold cross-validation{repeats}"
    else:
        how_often = "once" if n_splits == 1 else f"{n_splits} times"
        design = {
            "folds": f"Performance was estimated by cross-validation, with {n_splits} folds in all",
            "holdouts": f"Performance was estimated on {pluralize(n_splits, 'random split')}",
            "fixed": f"Each method was trained {how_often}, and scored on one fixed {evidence.part} set",
            "one_model": f"Each model was scored once, on one {evidence.part} set",
        }[evidence.design]
    if stored is None:
        return f"{design}."
    if stored.group_leak is None:
        return f"{design}; patients were not identified, so one patient's images may have been in several parts."
    if stored.group_leak:
        share = f"{100 * stored.group_leak:.3g}%"
        return f"{design}; {share} of the scored images were of a patient who was also seen in training."
    return f"{design}, with no patient both scored and seen in training."


def _describe_parts(results: Results) -> Iterator[str]:
    for name, stored in results.datasets.items():
        sizes = {part: sum(counted.counts) for part, counted in stored.first_split.items()}
        if parts := [f"{size:,} in its {PART_NAMES.get(part, part)} part" for part, size in sizes.items() if size]:
            yield f"Of the images of {name}, the first split had {join_with_and(parts)}."


def _describe_training(results: Results) -> Iterator[str]:
    methods = list(dict.fromkeys(results.runs.method))
    if len(methods) > 1:
        yield f"We compared {len(methods)} methods ({join_with_and(methods, MAX_NAMES)})."
        yield "[Give each method's full name and source.]"
    if not results.settings:
        yield "[Describe the networks and their training.]"
    for architecture in dict.fromkeys(name for name, _ in results.settings):
        own = pd.DataFrame([settings for (name, _), settings in results.settings.items() if name == architecture])
        shared = {key: values.iloc[0] for key, values in own.items() if values.nunique(dropna=False) == 1}
        start = (
            "published weights"
            if shared.get("pretrained")
            else "given weights"
            if "weights" in shared
            else "random weights"
        )
        trained = (
            f"was frozen at its {start}, and only a linear head was trained"
            if shared.get("frozen")
            else f"was trained from {start}"
        )
        words = {
            "optimizer": "optimiser",
            "lr": "learning rate",
            "batch_size": "batch size",
            "max_epochs": "epochs at most",
        }
        recipe = "; ".join(f"{word}: {shared[key]}" for key, word in words.items() if key in shared)
        epoch = (
            "" if own.get("monitor", pd.Series()).isna().all() else ", and the epoch was chosen on validation images"
        )
        yield f"The network {shared.get('network', architecture)} {trained}{f' ({recipe})' if recipe else ''}{epoch}."
    if results.tuned is not None:
        settings = join_with_and(list(results.tuned.setting.unique()))
        yield f"We tuned {settings} on validation images, with a separate search for each method."


def _describe_statistics(overview: Overview) -> Iterator[str]:
    lead, results = overview.lead, overview.results
    designs = {each.design for each in lead.evidence if each.knows_patients}
    yield f"The primary measure was the {lead.title}."
    if designs and len(lead.estimates):
        how = "by a bootstrap" if lead.metric in BOOTSTRAP_FORMULAS else "by leaving out one at a time"
        training = " and for chance in training" if any(each.n_splits > 1 for each in lead.evidence) else ""
        units = "patients" if overview.names_any_patients else "images"
        yield f"{results.confidence} confidence intervals allow for the sampling of {units} ({how}){training}."
    if len(lead.estimates) and any(map(is_resampled, designs)):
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
    findings = overview.findings
    tables, targets = findings.tables, findings.request.targets
    if len(tables["referral"]):
        by_patient = ", and a patient counted as their worst image" if overview.names_any_patients else ""
        yield f"Grade {targets.refer_from} or higher needed referral{by_patient}."
    if any(each.n_splits > 1 for each in overview.lead.evidence):
        yield (
            "The metrics and the AUC for referral are means over the splits. The other figures on referral, and those "
            "on single grades, calibration and ranges, pool the answers of the splits."
        )
        if len(tables["subgroups"]):
            yield "So do the figures for subgroups, which therefore need not match the means."
    if len(tables["ranges"]):
        fitted = [
            "a temperature for the probabilities",
            f"conformal ranges of grades for a coverage of {targets.coverage:g} in each grade",
        ]
        if (tables["referral"].threshold != RULE).any():
            fitted.append(f"a threshold for a sensitivity of {targets.sensitivity:g}")
        yield f"We fitted {join_with_and(fitted)}, {where_fitted(overview)}."


def where_fitted(overview: Overview) -> str:
    """Say on which images the temperatures, ranges and thresholds were fitted."""
    parts, n_cross_fitted = overview.findings.advice_columns, len(overview.findings.cross_fitted)
    units = "patients" if overview.names_any_patients else "images"
    cross_fitted = f"by {CROSS_FITTING_FOLDS}-fold cross-fitting over the scored {units}"
    places = [cross_fitted] if n_cross_fitted else []
    if any(part.load_validation for part in parts):
        places.append("on each run's validation images")
    if any(part.calibration for part in parts):
        places.append("when the model was registered")
    return " or ".join(reversed(places))


def _in_words(row: Any, results: Results) -> str:
    interval = format_interval(row.low, row.high)
    return format_estimate(row.value, row.low, row.high) + (
        f" ({results.confidence} CI {interval})" if pd.notna(row.low) else ""
    )


def _describe_scores(overview: Overview, test_set: TestSet) -> Iterator[str]:
    lead, best = overview.lead, test_set.best
    own = lead.estimates[(lead.estimates[list(best._fields)] == pd.Series(best._asdict())).all(axis=1)]
    for row in own.itertuples():
        patients = f" of {row.groups:,} patients" if overview.names_patients(best) else ""
        which = f"the best {lead.title}," if len(test_set.cells) > 1 else f"a {lead.title} of"
        yield (
            f"On {test_set.title} ({row.images:,} images{patients}), {overview.name_of(best)} had {which} "
            f"{_in_words(row, overview.results)}."
        )


def _describe_grades(overview: Overview, test_set: TestSet) -> str:
    """Give the sensitivity for each grade, because a high kappa can hide a grade that is seldom found."""
    confusion = overview.findings.curves[test_set.best].confusion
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
    rows = overview.rows("referral", [test_set.best]).query("unit == 'image'").dropna(subset="value")
    names = {"auc": "an AUC", "sensitivity": "a sensitivity", "specificity": "a specificity"}
    for threshold, own in rows[rows.measure.isin(names)].groupby("threshold", sort=False):
        figures = join_with_and(
            [f"{names[row.measure]} of {_in_words(row, overview.results)}" for row in own.itertuples()]
        )
        if threshold == RULE:
            grade, model = own.refer_from.iloc[0], own.model.iloc[0]
            yield f"For referring images of grade {grade} or higher, {model} had {figures}."
            yield "There, the predicted grade decided which images were referred."
        else:
            yield f"Referring by a probability threshold that aimed at a sensitivity of {threshold} gave {figures}."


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
            f"{_in_words(row, overview.results)} for {row.subgroup} ({pluralize(row.images, 'image')})"
            for row in shown.itertuples()
        ]
        spread = f"was {join_with_and(figures)}" if shown is own else f"ranged from {' to '.join(figures)}"
        yield f"By {attribute}, the {overview.results.title(overview.subgroup_metric)} {spread}."
    if undefined := [f"{row.attribute} {row.subgroup}" for row in rows[rows.value.isna()].itertuples()]:
        title = overview.results.title(overview.subgroup_metric)
        yield f"The {title} was undefined for {join_with_and(undefined, MAX_NAMES)}."
