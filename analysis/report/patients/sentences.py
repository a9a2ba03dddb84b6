"""Put the conclusions into words, together with the limits within which they hold."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.stats.conclusions import Conclusion, pairs_involving
from analysis.studies.design import MIN_TRAININGS, is_resampled
from analysis.studies.study import Study
from analysis.wording.numbers import format_estimate, format_interval, format_p_statement, join_with_and

MAX_NAMES_IN_SENTENCE = 6


def tied_for_first(best_first: pd.Series) -> list[str]:
    """Return the levels whose value equals the first one, apart from rounding error."""
    return list(best_first.index[np.isclose(best_first, best_first.iloc[0], rtol=1e-12, atol=0)])


def with_leak(sentences: Iterable[str], leak: str) -> list[str]:
    """Add a clause from `Study.leak` to each sentence, since any one of them may be quoted alone."""
    return [each if leak in each else f"{each.removesuffix('.')}, although {leak}." for each in sentences]


def averaged_factors(results: Study, conclusion: Conclusion) -> str:
    """Return what the levels' scores are averaged over, such as "architectures", or "" if they are not."""
    return join_with_and([f"{f}s" for f in results.factors_within_dataset if conclusion.cells[f].nunique() > 1])


def verdicts(results: Study, metric: str, conclusion: Conclusion, best: str) -> pd.DataFrame:
    """Return the tests of `best` against each other level, with the strongest rival first.

    The added column `verdict` is "ahead" or "behind" if the difference is significant, "open" if it is not, and
    "untested" if no test was possible.
    """
    pairs = pairs_involving(best, conclusion.pairs).reindex(conclusion.scores.index.drop(best))
    # When runs are missing, the splits that a pair shares can favour the level with the worse overall mean.
    leads = results.sign(metric) * pairs.difference > 0
    verdict = np.select(
        [pairs.p_holm.isna(), pairs.p_holm >= results.alpha, leads], ["untested", "open", "ahead"], "behind"
    )
    return pairs.assign(verdict=verdict, obstacle=pairs.obstacle.fillna("no split has results for both"))


def describe_score(results: Study, conclusion: Conclusion) -> str:
    """Return the best level's score, followed by its interval and what it was measured on if those are known."""
    score = conclusion.scores.iloc[0]
    if np.isnan(score.low):
        return format_estimate(score.value, score.low, score.high)
    patients = f" of {pluralize(int(score.groups), 'patient')}" if _has_patients(results, conclusion) else ""
    return (
        f"{format_estimate(score.value, score.low, score.high)}, {results.confidence} confidence interval "
        f"{format_interval(score.low, score.high)}, from {score.images:,.0f} images{patients}"
    )


def describe_tests(results: Study, metric: str, conclusion: Conclusion, subject: str) -> list[str]:
    """Say what the tests make of the best level's lead. `subject` is the word by which sentences refer to it."""
    best, sentences = conclusion.scores.index[0], []
    pairs = verdicts(results, metric, conclusion, best)
    for (verdict, obstacle), rivals in pairs.groupby(["verdict", "obstacle"]):
        names, evidence = _list_names(rivals, len(pairs)), describe_difference(results, conclusion, rivals)
        difference = f"its difference from {names}" if subject == "It" else f"how {best} differs from {names}"
        sentences.append(
            {
                "ahead": f"{subject} can be expected to beat {names} on {_scope(results, conclusion)} {evidence}.",
                "behind": (
                    f"However, on the splits where both have results, {best} is significantly worse than {names} "
                    f"{evidence}."
                ),
                "open": f"{subject} does not differ significantly from {names} {evidence}.",
                "untested": f"No claim is made about {difference}, because {obstacle}.",
            }[verdict]
        )
    margin = results.metrics[metric].margin or 0
    if len(equivalent := pairs[(pairs.low > -margin) & (pairs.high < margin)]):
        sentences.append(
            f"{subject} is practically equivalent to {_list_names(equivalent, len(pairs))}: the whole confidence "
            f"interval of the difference lies between -{margin:g} and {margin:g}."
        )
    return sentences


def describe_limits(results: Study, conclusions: list[Conclusion]) -> list[str]:
    """Return a sentence for each limit that applies to the intervals and tests of these conclusions."""
    stated = [each for each in conclusions if each.has_test or each.scores.low.notna().any()]
    tested, sentences = [each for each in stated if each.has_test], []
    if averaged := max((averaged_factors(results, each) for each in stated if len(each.scores) > 1), default=""):
        sentences.append(
            f"The comparisons of {results.compare}s rest on averages over {averaged}, and may not hold for each."
        )
    if stated and (results.training and results.training.plan.tuning and results.training.plan.tuning.is_done_once):
        sentences.append(
            "The figures rest on one tuning search for each cell, so they hold for the values that it chose. "
            "Another search might choose other values."
        )
    if fixed := [each for each in stated if each.design == "fixed" and each.from_patients and each.n_splits > 1]:
        which = "The figures" if len(fixed) == len(stated) else f"The figures on {_list_titles(fixed)}"
        is_leaky = any(results.leak(each.dataset, each.part) for each in fixed)
        units = "patients" if all(_has_patients(results, each) for each in fixed) else "images"
        tested_on = "the sampling of the scored images" if is_leaky else f"new {units}"
        sentences.append(
            f"{which} allow for {tested_on} and for chance in training, but hold for this one training set only."
        )
    if any(each.n_splits == 1 for each in stated):
        sentences.append(
            "These figures are about the very models that were scored, and do not allow for chance in training."
            + (f" To compare the methods behind them, train each at least {MIN_TRAININGS} times." if tested else "")
        )
    if any(not each.from_patients and each.design != "fixed" for each in tested):
        sentences.append(
            "The answers for single images are not known, so the tests are corrected paired t-tests, with a variance "
            "that is increased by a factor calibrated by simulation."
        )
    if (n_tests := sum(each.pairs.p.count() for each in tested)) > 1:
        where = f" on {pluralize(len(tested), 'test set')}" if len(tested) > 1 else ""
        sentences.append(
            f"The p-values are adjusted by Holm's method for all {n_tests:,} comparisons{where}. The intervals are not."
        )
    return sentences


def explain_methods(conclusions: list[Conclusion]) -> list[str]:
    """Return the paragraphs that say which question the conclusions answer, and how their intervals were computed."""
    designs = {each.design for each in conclusions if each.from_patients}
    paragraphs = []
    if designs:
        paragraphs.append(
            "This section asks how the methods would do on new patients like those tested. The intervals and tests "
            "measure how much a result changes when each patient is left out of the test images, or, for the "
            "metrics that take a minimum, a maximum or bins, when the patients are drawn at random. Where a method was "
            "trained several times, they add how much its results differ between trainings. They cannot allow for a "
            "rare failure, such as a collapse, that none of those trainings showed."
        )
    if any(map(is_resampled, designs)):
        paragraphs.append(
            "A training sample can also be lucky, which saved outputs barely reveal. To allow for that on resampled "
            "splits, the variance between patients is multiplied by a factor c, from 1.5 for good models to 2.6 for "
            "useless ones. That factor was calibrated by simulation and is not derived from theory, so the published "
            "corrected t-test (Nadeau and Bengio 2003) is shown beside this test."
        )
    if from_runs := [each for each in conclusions if len(each.pairs) and not each.from_patients]:
        paragraphs.append(
            f"{'For some metrics, only' if designs else 'Only'} each run's score is known, and not its answer for each "
            + (
                "image. Their differences are tested by the paired t-test over seeds, which holds for this split only."
                if from_runs[0].design == "fixed"
                else "image. Their differences are tested by the corrected paired t-test (Nadeau and Bengio 2003), "
                "which asks about new images. Its variance is multiplied by a factor c, from 1.5 for good models to "
                "2.6 for those whose kappa is zero or unknown. That factor was calibrated by simulation and is not "
                "derived from theory, so the test without it is shown beside."
            )
        )
    return paragraphs


def _has_patients(results: Study, conclusion: Conclusion) -> bool:
    """Return whether the images were grouped into patients, and not merely into the copies of one image."""
    dataset, score = results.datasets.get(conclusion.dataset), conclusion.scores.iloc[0]
    if dataset and not conclusion.is_external:
        return conclusion.from_patients and dataset.group_leak is not None
    return bool(score.groups < score.images)


def _scope(results: Study, conclusion: Conclusion) -> str:
    if conclusion.design == "fixed" and not conclusion.from_patients:
        return "this one split, on average over random seeds"
    if conclusion.part == "validation":
        return "validation images like these"
    if results.leak(conclusion.dataset, conclusion.part):
        return "images like those scored"
    return f"new {'patients' if _has_patients(results, conclusion) else 'images'} of this kind"


def describe_difference(results: Study, conclusion: Conclusion, rivals: pd.DataFrame) -> str:
    """Return a bracket with the test of the first of these rows of `verdicts`."""
    averaged = averaged_factors(results, conclusion)
    strongest, n_splits = rivals.iloc[0], conclusion.n_splits
    fewer = f", based on only {strongest.splits:.0f} of {n_splits} splits" if strongest.splits < n_splits else ""
    test = (
        f", {results.confidence} confidence interval {format_interval(strongest.low, strongest.high)}, "
        f"adjusted {format_p_statement(strongest.p_holm)}"
    )
    return (
        f"({f'averaged over {averaged}, ' if averaged else ''}"
        f"{'for the strongest of them, ' if len(rivals) > 1 else ''}"
        f"{strongest.a} minus {strongest.name} is "
        f"{format_estimate(strongest.difference, strongest.low, strongest.high, signed=True)}"
        f"{test if np.isfinite(strongest.p_holm) else ''}{fewer})"
    )


def _list_names(rivals: pd.DataFrame, n_rivals: int) -> str:
    is_everyone = len(rivals) == n_rivals > MAX_NAMES_IN_SENTENCE
    return f"each of the other {n_rivals}" if is_everyone else join_with_and(list(rivals.index))


def _list_titles(conclusions: list[Conclusion]) -> str:
    return join_with_and([each.title for each in conclusions])
