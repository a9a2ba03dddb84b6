"""Writes the report's opening paragraphs, which say which level (usually which method) is best, and how surely."""

from collections import Counter

import pandas as pd

from analysis.errors import pluralize
from analysis.report.check import Finding
from analysis.report.patients.sentences import (
    describe_limits,
    describe_score,
    describe_tests,
    tied_for_first,
    verdicts,
    with_leak,
)
from analysis.report.shared_rule import count_under_shared_rule, describe_shared_rule
from analysis.stats.comparison import Comparison
from analysis.stats.conclusions import Conclusion
from analysis.stats.friedman import MIN_DATASETS
from analysis.studies.study import Study
from analysis.wording.numbers import (
    format_p_statement,
    join_with_and,
    name_combinations,
)


def opening_paragraphs(comparison: Comparison, health: list[Finding]) -> list[str]:
    """Return the paragraphs that open the report.

    There is one for each test set, except that datasets share one if there are enough to rank. If only the runs' scores
    are known, the next is about the study's own images. Then come the limits of these claims, the
    candidates for registering, and the names of the health checks that gave a warning.
    """
    results, described, paragraphs = comparison.study, comparison.conclusions, []
    if len(results.by_dataset()) >= MIN_DATASETS and len(results.levels) > 1:
        sentences = _describe_many_datasets(comparison, [each for each in described if not each.is_external])
        paragraphs.append(" ".join(with_leak(sentences, results.any_leak())))
        described = [each for each in described if each.is_external]
    for conclusion in described:
        leak = results.leak(conclusion.dataset, conclusion.part) if conclusion.dataset else results.any_leak()
        paragraphs.append(" ".join(with_leak(_describe_test_set(comparison, conclusion), leak)))
    if len(results.levels) > 1 and not comparison.rests_on_patients:
        if reason := comparison.why_no_paired_test:
            paragraphs.append(f"Nothing can be said about new images, because {reason}.")
        paragraphs.append(" ".join(with_leak(_describe_study_images(comparison), results.any_leak())))
    if limits := describe_limits(results, comparison.conclusions):
        paragraphs.append(" ".join(limits))
    if choices := _describe_choices(results):
        paragraphs.append(" ".join(choices))
    if warnings := [f'"{finding.check}"' for finding in health if finding.status == "warning"]:
        advice = "Before you cite these results, read the warnings in the report's health checks, under"
        paragraphs.append(" ".join([*describe_faulty_runs(results), f"{advice} {join_with_and(warnings)}."]))
    return paragraphs


def describe_faulty_runs(results: Study) -> list[str]:
    """Return a sentence on the runs that collapsed, and one on those that diverged, if there are any."""
    faults = {"collapsed": "predicted the same class for every image", "diverged": "diverged during training"}
    method = "method" if "method" in results.all_factors else results.compare
    return [
        f"These figures include {pluralize(len(runs), 'run')} of {join_with_and(list(runs[method].unique()))} "
        f"that {fault}."
        for flag, fault in faults.items()
        if flag in results.runs and flag not in results.metrics and len(runs := results.runs[results.runs[flag]])
    ]


def _describe_choices(results: Study) -> list[str]:
    """Name `register`'s candidates. They need not be the best on the test images, with which the page leads."""
    sentences, chosen = [], []
    for dataset, choice in (results.training.to_register if results.training else {}).items():
        if isinstance(choice, str):
            sentences.append(f"For {dataset}, `ordsweep register` will choose no model: {choice.rstrip('.')}.")
        else:
            network = f" on {choice.architecture}" if results.runs.architecture.nunique() > 1 else ""
            chosen.append(f"{choice.method}{network} for {dataset}")
    if chosen and (results.runs.method.nunique() > 1 or results.runs.architecture.nunique() > 1):
        best = f"Validation images favour {join_with_and(chosen)}"
        sentences.insert(0, f"{best}, which `ordsweep register` takes by default if its checks pass.")
    return sentences


def _describe_test_set(comparison: Comparison, conclusion: Conclusion) -> list[str]:
    """Return the sentences that name the best level on one test set and say what the tests make of its lead."""
    results, means = comparison.study, conclusion.scores.value
    on_test_set = f"On {conclusion.title}, " if conclusion.title else ""
    title = comparison.title if conclusion.is_external else _metric_title(comparison)
    if means.empty:
        reason = comparison.why_no_value(conclusion.dataset, conclusion.part)
        return [f"{on_test_set or 'In this study, '}there is no mean {title}, because {reason}."]
    best, leaders, score = means.index[0], tied_for_first(means), describe_score(results, conclusion)
    if len(means) == 1:
        mean = f"{on_test_set}{best} has a mean {title} of {score}"
        if pooled := [factor for factor in results.factors_within_dataset if results.runs[factor].nunique() > 1]:
            return [f"{mean}, averaged over {join_with_and(pooled)} (to compare those, use --compare {pooled[0]})."]
        if conclusion.design == "one_model":
            return [f"{on_test_set}the {title} of {best} is {score}."]
        return [f"{mean}, and there is nothing to compare it with."]
    whose = f"for {best}, " if len(leaders) > 1 and conclusion.scores.low.notna().iloc[0] else ""
    first, *sentences = _describe_lead(comparison, leaders, conclusion.cells, f" {title} ({whose}{score})")
    if len(conclusion.pairs):
        sentences += describe_tests(results, comparison.metric, conclusion, "It" if len(leaders) == 1 else best)
    return [on_test_set + first, *sentences, *describe_shared_rule(comparison, conclusion)]


def _metric_title(comparison: Comparison) -> str:
    return f"validation {comparison.title}" if comparison.study.scored_on_validation else comparison.title


def _describe_lead(comparison: Comparison, leaders: list[str], runs: pd.DataFrame, metric_text: str = "") -> list[str]:
    """Say which level has the best mean, and in how many combinations of the other factors it comes first.

    The count is given because a level can have the best pooled mean and still be behind in most combinations.
    """
    if len(leaders) > 1:
        return [f"{join_with_and(leaders)} share the best mean{metric_text}."]
    results, (leader,) = comparison.study, leaders
    lead = f"{leader} has the best mean{metric_text}."
    if not (factors := [factor for factor in results.factors if runs[factor].nunique() > 1]):
        return [lead]
    means = runs.groupby([*factors, results.compare])[comparison.metric].mean().unstack()
    means = (results.sign(comparison.metric) * means).round(12)
    leads_by = (means[leader] - means.drop(columns=leader).max(axis=1)).dropna()
    n_wins = (leads_by > 0).sum()
    return [
        lead,
        f"{'When' if n_wins else 'However, when'} the {len(leads_by)} {name_combinations(factors)} are taken "
        f"one at a time, it comes first in {n_wins or 'none'} of them.",
    ]


def _describe_many_datasets(comparison: Comparison, conclusions: list[Conclusion]) -> list[str]:
    """Return the sentences that name the level with the best mean rank, and count the datasets on which it wins."""
    results, title, ranks = comparison.study, _metric_title(comparison), comparison.friedman
    leaders_on = {each.dataset: tied_for_first(each.scores.value) for each in conclusions if len(each.scores) > 1}
    winner_on = {name: leaders[0] for name, leaders in leaders_on.items() if len(leaders) == 1}
    if not winner_on:
        return [f"There is no dataset on which one {results.compare} has a better mean {title} than all the others."]
    if ranks is None:
        leaders = [Counter(winner_on.values()).most_common(1)[0][0]]
        sentences = [
            f"There is no ranking over datasets, because fewer than {MIN_DATASETS} datasets have results for every "
            f"{results.compare}."
        ]
    else:
        top, leaders = ranks.iloc[-1], tied_for_first(ranks.set_index("level").mean_rank[::-1])
        sentences = [
            f"Over {top.datasets} datasets, {join_with_and(leaders)} {'has' if len(leaders) == 1 else 'share'} the "
            f"best mean rank by {title} ({top.mean_rank:.2f}, where 1 is first place)."
        ]
        if top.p >= results.alpha:
            sentences.append(
                f"Friedman's test finds no significant difference among the ranks ({format_p_statement(top.p)})."
            )
        else:
            sentences.append(f"Friedman's test finds that the ranks differ ({format_p_statement(top.p)}).")
            sentences.append(f"Nemenyi's test {_describe_test_outcome(ranks, leaders)}.")
    for leader in leaders:
        won = [each for each in conclusions if winner_on.get(each.dataset) == leader]
        sentence = f"Not counting ties, {leader} has the best mean on {pluralize(len(won), 'dataset')}"
        if any(each.has_test for each in won):
            n_clear = sum((verdicts(results, comparison.metric, each, leader).verdict == "ahead").all() for each in won)
            sentence += f", and on {n_clear} of those it is significantly better than all the others"
        sentences += [f"{sentence}.", *count_under_shared_rule(comparison, conclusions, leader)]
    obstacles = [obstacle for each in conclusions for obstacle in each.pairs.obstacle]
    if obstacles and all(obstacles):
        sentences.append(f"No claim is made about any single dataset, because {obstacles[0]}.")
    return sentences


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
        f"does not find {pronoun} significantly different from {join_with_and(not_separated)}"
        if not_separated
        else f"finds {pronoun} significantly better than all the others"
    )


def _describe_study_images(comparison: Comparison) -> list[str]:
    """Return the sentences about the study's own images. They rest on Tukey's test or on the permutation test."""
    test, ranking, restriction = "Tukey's test", comparison.tukey.ranking, ""
    if not comparison.assumptions.looks_normal and comparison.permutation is not None:
        test, ranking = "the permutation test", comparison.permutation.ranking
        restriction = f" and using only {comparison.permutation_scope}" if comparison.permutation_scope else ""
    if ranking.empty or not ranking.subsets.iloc[-1]:
        return ["Tukey's test could not be carried out.", *comparison.caveats]
    pooled = [factor for factor in comparison.model.factors if factor != comparison.study.compare]
    averaged = f", averaged over {join_with_and(pooled)}" if pooled else ""
    leaders = tied_for_first(ranking.set_index("level")["mean"][::-1])
    first, *others = _describe_lead(comparison, leaders, comparison.study.runs)
    return [
        f"On the images in this study{averaged}{restriction}, {first}",
        *others,
        f"For these images only, {test} {_describe_test_outcome(ranking, leaders)}.",
    ]
