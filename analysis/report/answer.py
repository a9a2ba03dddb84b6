"""Writes the report's opening paragraphs, which say which level (usually which method) is best, and how surely."""

from collections import Counter

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.report.comparison import Comparison
from analysis.report.health import Finding
from analysis.report.numbers import (
    format_number,
    format_p_statement,
    format_probability,
    join_with_and,
    name_combinations,
)
from analysis.stats.friedman import MIN_DATASETS

PRACTICALLY_CERTAIN = 0.95  # Two levels are called equivalent when the probability of that is higher than this.
MAX_NAMES_IN_SENTENCE = 6


def opening_paragraphs(comparison: Comparison, health: list[Finding]) -> list[str]:
    """Return the paragraphs that open the report.

    There is one for each dataset, or a single one for all datasets if there are enough to rank. The next is about the
    study's own images, with all datasets pooled. The last names the health checks that gave a warning, if any did.
    """
    datasets = list(comparison.results.by_dataset())
    if len(datasets) < MIN_DATASETS or len(comparison.results.levels) == 1:
        paragraphs = [_describe_dataset(comparison, dataset) for dataset in datasets]
    else:
        paragraphs = [_describe_many_datasets(comparison, datasets)]
    if len(comparison.results.levels) > 1:
        if reason := comparison.why_no_paired_test:
            paragraphs.append(f"Nothing can be said about new images, because {reason}.")
        paragraphs.append(_describe_study_images(comparison))
    if warnings := [f'"{finding.check}"' for finding in health if finding.status == "warning"]:
        n_collapsed = comparison.results.runs.get("collapsed", pd.Series()).sum()
        collapsed = (
            f"These figures include {pluralize(n_collapsed, 'run')} that predicted the same class for every image. "
            if n_collapsed
            else ""
        )
        paragraphs.append(
            f"{collapsed}Before you cite these results, read the warnings in the report's health checks, under "
            f"{join_with_and(warnings)}."
        )
    return paragraphs


def pairs_involving(level: str, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs that include `level`, indexed by the other level.

    Pairs are reversed where needed, so that `level` is always `a` and each difference is `level` minus the other.
    """
    swapped = {"a": "b", "b": "a", "low": "high", "high": "low", "p_better": "p_worse", "p_worse": "p_better"}
    reversed_pairs = pairs[pairs.b == level].rename(columns=swapped)
    reversed_pairs[["difference", "low", "high"]] *= -1
    return pd.concat([pairs[pairs.a == level], reversed_pairs]).set_index("b")


def _paired_verdicts(comparison: Comparison, dataset: str, best: str) -> pd.DataFrame:
    """Return the paired tests of `best` against each other level on one dataset, with the strongest rival first.

    The added column `verdict` is "ahead" or "behind" if the difference is significant, "open" if it is not, and
    "untested" if no test was possible.
    """
    pairs = pairs_involving(best, comparison.paired[dataset]).reindex(comparison.means_on(dataset).index[1:])
    # When runs are missing, the splits that a pair shares can favour the level with the worse overall mean.
    leads = comparison.results.sign(comparison.metric) * pairs.difference > 0
    verdict = np.select(
        [pairs.p_holm.isna(), pairs.p_holm >= comparison.results.alpha, leads], ["untested", "open", "ahead"], "behind"
    )
    return pairs.assign(verdict=verdict)


def _describe_dataset(comparison: Comparison, dataset: str) -> str:
    """Return the paragraph that names the best level on one dataset and says what the paired tests make of its lead."""
    results, means = comparison.results, comparison.means_on(dataset)
    on_dataset, title = f"On {dataset}, " if dataset else "", _metric_title(comparison)
    if means.empty:
        return f"{on_dataset or 'In this study, '}too many results are missing for any comparison of {title}."
    best, leaders = means.index[0], _tied_for_first(means)
    if len(means) == 1:
        mean = f"{on_dataset}{best} has a mean {title} of {format_number(means.iloc[0])}"
        if pooled := [factor for factor in results.factors_within_dataset if results.runs[factor].nunique() > 1]:
            return f"{mean}, averaged over {join_with_and(pooled)}. To compare those, use --compare {pooled[0]}."
        return f"{mean}, and there is nothing to compare it with."
    runs = results.by_dataset()[dataset]
    sentences = [on_dataset + _describe_lead(comparison, leaders, runs, f" {title} ({format_number(means.iloc[0])})")]
    if dataset not in comparison.paired:
        return sentences[0]

    pairs = _paired_verdicts(comparison, dataset, best)
    subject, n_splits = "It" if len(leaders) == 1 else best, runs[results.split].nunique()
    images = "validation images like these" if results.scored_on_validation else "new images of this kind"
    scope = "this one split, on average over random seeds" if results.repeats_are_seeds else images
    for verdict, rivals in pairs.groupby("verdict"):
        names, strongest = join_with_and(list(rivals.index), MAX_NAMES_IN_SENTENCE), rivals.iloc[0]
        fewer = f", based on only {strongest.splits:.0f} of {n_splits} splits" if strongest.splits < n_splits else ""
        evidence = (
            f"({'against the best of these, ' if len(rivals) > 1 else ''}"
            f"{best} minus {strongest.name} is {format_number(strongest.difference, signed=True)}, "
            f"{results.confidence} confidence interval {format_number(strongest.low)} to "
            f"{format_number(strongest.high)}, adjusted {format_p_statement(strongest.p_holm)}{fewer})"
        )
        sentences.append(
            {
                "ahead": f"{subject} can be expected to beat {names} on {scope} {evidence}.",
                "behind": (
                    f"However, on the splits where both have results, {best} is significantly worse than {names} "
                    f"{evidence}."
                ),
                "open": f"{subject} does not differ significantly from {names} {evidence}.",
                "untested": (
                    f"{subject} could not be tested against {names}: the test needs results for both on at least two "
                    "splits, and their difference must vary between those splits."
                ),
            }[str(verdict)]
        )
    if len(equivalent := pairs[pairs.p_equivalent > PRACTICALLY_CERTAIN]):
        sentences.append(
            f"{subject} is practically equivalent to {join_with_and(list(equivalent.index), MAX_NAMES_IN_SENTENCE)}, "
            f"meaning that the difference is no more than {equivalent.margin.iloc[0]:g} "
            f"({'lowest ' if len(equivalent) > 1 else ''}probability "
            f"{format_probability(equivalent.p_equivalent.min())})."
        )
    return " ".join(sentences)


def _metric_title(comparison: Comparison) -> str:
    return f"validation {comparison.title}" if comparison.results.scored_on_validation else comparison.title


def _tied_for_first(best_first: pd.Series) -> list[str]:
    """Return the levels whose value equals the first one, apart from rounding error."""
    return list(best_first.index[np.isclose(best_first, best_first.iloc[0], rtol=1e-12, atol=0)])


def _describe_lead(comparison: Comparison, leaders: list[str], runs: pd.DataFrame, metric_text: str = "") -> str:
    """Say which level has the best mean, and in how many combinations of the other factors it comes first.

    The count is given because a level can have the best pooled mean and still be behind in most combinations.
    """
    if len(leaders) > 1:
        return f"{join_with_and(leaders)} share the best mean{metric_text}."
    results, (leader,) = comparison.results, leaders
    lead = f"{leader} has the best mean{metric_text}."
    if not (factors := [factor for factor in results.factors if runs[factor].nunique() > 1]):
        return lead
    means = runs.groupby([*factors, results.compare])[comparison.metric].mean().unstack()
    means = (results.sign(comparison.metric) * means).round(12)
    leads_by = (means[leader] - means.drop(columns=leader).max(axis=1)).dropna()
    n_wins = (leads_by > 0).sum()
    return (
        f"{lead} {'When' if n_wins else 'However, when'} the {len(leads_by)} {name_combinations(factors)} are taken "
        f"one at a time, it comes first in {n_wins or 'none'} of them."
    )


def _describe_many_datasets(comparison: Comparison, datasets: list[str]) -> str:
    """Return the paragraph that names the level with the best mean rank, and counts the datasets on which it wins."""
    results, title, ranks = comparison.results, _metric_title(comparison), comparison.friedman
    leaders_on = {name: _tied_for_first(means) for name in datasets if len(means := comparison.means_on(name)) > 1}
    winner_on = {name: leaders[0] for name, leaders in leaders_on.items() if len(leaders) == 1}
    if not winner_on:
        return f"There is no dataset on which one {results.compare} has a better mean {title} than all the others."
    if ranks is None:
        leaders = [Counter(winner_on.values()).most_common(1)[0][0]]
        sentences = [
            f"There is no ranking over datasets, because fewer than {MIN_DATASETS} datasets have results for every "
            f"{results.compare}."
        ]
    else:
        top, leaders = ranks.iloc[-1], _tied_for_first(ranks.set_index("level").mean_rank[::-1])
        sentences = [
            f"Over {top.datasets} datasets, {join_with_and(leaders)} {'has' if len(leaders) == 1 else 'share'} the "
            f"best mean rank by {title} ({top.mean_rank:.2f}, where 1 is first place)."
        ]
        if top.p >= results.alpha:
            sentences.append(
                f"Friedman's test finds no significant difference among the ranks ({format_p_statement(top.p)})."
            )
        else:
            sentences.append(
                f"Friedman's test finds that the ranks differ ({format_p_statement(top.p)}). "
                f"Nemenyi's test {_describe_test_outcome(ranks, leaders)}."
            )
    for leader in leaders:
        won = [dataset for dataset, winner in winner_on.items() if winner == leader]
        sentence = f"Not counting ties, {leader} has the best mean on {pluralize(len(won), 'dataset')}"
        if comparison.paired:
            n_clear = sum((_paired_verdicts(comparison, dataset, leader).verdict == "ahead").all() for dataset in won)
            sentence += f", and on {n_clear} of those the paired test finds it significantly better than all the others"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _describe_test_outcome(ranking: pd.DataFrame, leaders: list[str]) -> str:
    """Return the words that follow a test's name and say whether it separates the leaders from the other levels.

    `ranking` lists the levels from worst to best, with the subsets that each is in.
    """
    if len(leaders) == len(ranking):
        return "finds no significant difference"
    best_subsets, pronoun = set(ranking.subsets.iloc[-1].split()), "it" if len(leaders) == 1 else "them"
    not_separated = [
        row.level
        for row in ranking.iloc[-2::-1].itertuples()
        if row.level not in leaders and best_subsets & set(row.subsets.split())
    ]
    return (
        f"does not find {pronoun} significantly different from {join_with_and(not_separated, MAX_NAMES_IN_SENTENCE)}"
        if not_separated
        else f"finds {pronoun} significantly better than all the others"
    )


def _describe_study_images(comparison: Comparison) -> str:
    """Return the paragraph about the study's own images. It rests on Tukey's test or on the permutation test."""
    test, ranking, restriction = "Tukey's test", comparison.tukey.ranking, ""
    if not comparison.assumptions.looks_normal and comparison.permutation is not None:
        test, ranking = "the permutation test", comparison.permutation.ranking
        restriction = f" and using only {comparison.permutation_scope}" if comparison.permutation_scope else ""
    if ranking.empty or not ranking.subsets.iloc[-1]:
        return " ".join(["Tukey's test could not be carried out.", *comparison.caveats])
    pooled = [factor for factor in comparison.model.factors if factor != comparison.results.compare]
    averaged = f", averaged over {join_with_and(pooled)}" if pooled else ""
    leaders = _tied_for_first(ranking.set_index("level")["mean"][::-1])
    return (
        f"On the images in this study{averaged}{restriction}, "
        f"{_describe_lead(comparison, leaders, comparison.results.runs)} "
        f"For these images only, {test} {_describe_test_outcome(ranking, leaders)}."
    )
