"""The report's opening sentences, and which test to cite. Both are computed from the results."""

from collections import Counter

import numpy as np
import pandas as pd

from analysis.comparison import Comparison
from analysis.errors import counted
from analysis.friedman import FEWEST_DATASETS
from analysis.health import Finding
from analysis.report.numbers import in_words, p_equals, probability, value
from analysis.results import metric_title
from analysis.tukey import ALPHA

PRACTICALLY_CERTAIN = 0.95


def answer(comparison: Comparison, health: list[Finding]) -> list[str]:
    """A short paragraph for each dataset, or for all of them if they are many; then the pooled view."""
    datasets = list(comparison.results.by_dataset())
    if len(datasets) < FEWEST_DATASETS:
        paragraphs = [_on_dataset(comparison, dataset) for dataset in datasets]
    else:
        paragraphs = [_over_datasets(comparison, datasets)]
    if len(comparison.results.levels) > 1:
        if reason := comparison.why_no_paired_test:
            paragraphs.append(f"Nothing can be said about new images: {reason}.")
        paragraphs.append(_on_these_images(comparison))
    if warnings := [finding.check.lower() for finding in health if finding.status == "warning"]:
        n_collapsed = comparison.results.runs.get("collapsed", pd.Series()).sum()
        collapsed = f"These figures include {counted(n_collapsed, 'run')} that predicted a single class. "
        paragraphs.append(
            f"{collapsed * bool(n_collapsed)}Before citing this, read the health checks on {in_words(warnings)}."
        )
    return paragraphs


def from_the_side_of(level: str, pairs: pd.DataFrame) -> pd.DataFrame:
    """The pairs that involve `level`, each turned so that it is `a`."""
    swapped = {"a": "b", "b": "a", "low": "high", "high": "low", "p_better": "p_worse", "p_worse": "p_better"}
    turned = pairs[pairs.b == level].rename(columns=swapped)
    turned[["difference", "low", "high"]] *= -1
    return pd.concat([pairs[pairs.a == level], turned]).set_index("b")


def _verdicts(comparison: Comparison, dataset: str, best: str) -> pd.DataFrame:
    pairs = from_the_side_of(best, comparison.paired[dataset]).reindex(comparison.means_on(dataset).index[1:])
    # With runs missing, the splits that a pair shares can favour the level with the worse overall mean.
    leads = comparison.results.sign(comparison.metric) * pairs.difference > 0
    verdict = np.select([pairs.p_holm.isna(), pairs.p_holm >= ALPHA, leads], ["untested", "open", "ahead"], "behind")
    return pairs.assign(verdict=verdict)


def _on_dataset(comparison: Comparison, dataset: str) -> str:
    results, means = comparison.results, comparison.means_on(dataset)
    place, title = f"On {dataset}, " if dataset else "", metric_title(comparison.metric)
    if means.empty:
        return f"{place or 'Here, '}the runs allow no comparison of {title}."
    best = means.index[0]
    if len(means) == 1:
        return f"{place}{best} has a mean {title} of {value(means.iloc[0])}, and there is nothing to compare it with."
    if len(tied := list(means.index[np.isclose(means, means.iloc[0], rtol=1e-12, atol=0)])) > 1:
        sentences = [f"{place}{in_words(tied)} share the best mean {title} ({value(means.iloc[0])})."]
    else:
        runs = results.by_dataset()[dataset]
        sentences = [
            f"{place}{best} has the best mean {title} ({value(means.iloc[0])}){_wins(comparison, runs, best)}."
        ]
    if dataset not in comparison.paired:
        return sentences[0]

    pairs = _verdicts(comparison, dataset, best)
    subject = "It" if len(tied) == 1 else best
    for verdict, rivals in pairs.groupby("verdict"):
        names, nearest = in_words(list(rivals.index)), rivals.iloc[0]
        evidence = (
            f"({f'against {nearest.name}: ' if len(rivals) > 1 else ''}{value(nearest.difference, signed=True)}, "
            f"95% interval {value(nearest.low)} to {value(nearest.high)}, adjusted {p_equals(nearest.p_holm)})"
        )
        scope = "across seeds on this one split" if results.repeats_are_seeds else "on new images of this kind"
        sentences.append(
            {
                "ahead": f"{subject} can be expected to beat {names} {scope} {evidence}.",
                "behind": f"Yet on the splits that both have, it is behind {names} {evidence}.",
                "open": f"The evidence does not separate it from {names} {evidence}.",
                "untested": f"Against {names} there is no test: that needs two splits on which the difference varies.",
            }[str(verdict)]
        )
    if len(alike := pairs[pairs.p_equivalent > PRACTICALLY_CERTAIN]):
        sentences.append(
            f"It is practically equivalent to {in_words(list(alike.index))}: within {alike.margin.iloc[0]:g}, with "
            f"probability {probability(alike.p_equivalent.min())} or more."
        )
    return " ".join(sentences)


def _wins(comparison: Comparison, runs: pd.DataFrame, level: str) -> str:
    """A pooled lead can hide that the level is behind in most parts of the design."""
    results = comparison.results
    factors = [factor for factor in results.factors if runs[factor].nunique() > 1]
    if not factors:
        return ""
    means = runs.groupby([*factors, results.compare])[comparison.metric].mean().unstack() * results.sign(
        comparison.metric
    )
    wins = (means[level] == means.max(axis=1)).sum()
    parts = f"{factors[0]}s" if len(factors) == 1 else f"({', '.join(factors)}) cells"
    return f", and the best in {wins} of the {len(means)} {parts}"


def _over_datasets(comparison: Comparison, datasets: list[str]) -> str:
    title, ranks = metric_title(comparison.metric), comparison.friedman
    best_on = {dataset: means.index[0] for dataset in datasets if len(means := comparison.means_on(dataset)) > 1}
    if not best_on:
        return f"No dataset allows a comparison of {title}."
    if ranks is None:
        leader = Counter(best_on.values()).most_common(1)[0][0]
        sentences = [
            f"Fewer than {FEWEST_DATASETS} datasets have every {comparison.results.compare}, so none is ranked."
        ]
    else:
        top = ranks.iloc[-1]
        leader, alike = top.level, _alongside_best(ranks)
        sentences = [f"Over {top.datasets} datasets, {leader} has the best mean rank by {title} ({top.mean_rank:.2f})."]
        if top.p >= ALPHA:
            sentences.append(f"Friedman's test finds no difference among the ranks ({p_equals(top.p)}).")
        else:
            rest = f"does not separate it from {in_words(alike)}" if alike else "puts it ahead of all others"
            sentences.append(f"The ranks differ (Friedman, {p_equals(top.p)}), and Nemenyi's test {rest}.")
    won = [dataset for dataset, best in best_on.items() if best == leader]
    sentences.append(f"{leader} has the best mean on {counted(len(won), 'dataset')}")
    if comparison.paired:
        clear = sum((_verdicts(comparison, dataset, leader).verdict == "ahead").all() for dataset in won)
        sentences[-1] += f", and on {clear} of those the paired test puts it ahead of all others"
    return " ".join(sentences) + "."


def _alongside_best(groups: pd.DataFrame) -> list[str]:
    best = set(groups.subsets.iloc[-1].split())
    return [row.level for row in groups.iloc[-2::-1].itertuples() if best & set(row.subsets.split())]


def _on_these_images(comparison: Comparison) -> str:
    test, groups = "Tukey's test", comparison.tukey.groups
    if not comparison.assumptions.looks_normal and comparison.permutation is not None:
        test, groups = "the permutation test", comparison.permutation.groups
    if groups.empty or not groups.subsets.iloc[-1]:
        return " ".join(["Tukey's test could not be made.", *comparison.caveats])
    pooled = [factor for factor in comparison.model.factors if factor != comparison.results.compare]
    start = "On these very images" + (f", pooled over {in_words(pooled)}" if pooled else "")
    best, alike = groups.level.iloc[-1], _alongside_best(groups)
    verdict = f"does not separate it from {in_words(alike)}" if alike else "puts it ahead of all others"
    wins = _wins(comparison, comparison.results.runs, best)
    return f"{start}, {best} has the best mean{wins}; {test} {verdict}."


def what_to_cite(comparisons: list[Comparison]) -> list[tuple[str, str]]:
    """For each kind of claim, the test that supports it and why."""
    first, results = comparisons[0], comparisons[0].results
    if reason := first.why_no_paired_test:
        new_images = f"No test here supports this: {reason}."
    elif results.repeats_are_seeds:
        new_images = (
            "No test here supports this, since the repeats are seeds on one fixed split. The paired t-test shows "
            "whether a difference exceeds what the seed alone would cause, on these test images."
        )
    else:
        new_images = (
            "Cite the corrected paired t-test (Nadeau and Bengio 2003), per dataset, with Holm's adjustment. Repeated "
            "holdouts share most of their images, and only this test allows for that. It uses a test share of "
            f"{results.test_share:g}. The correction is approximate, so a p-value just under 0.05 is weak evidence."
        )
    normal = [each.metric for each in comparisons if each.assumptions.looks_normal]
    others = [each.metric for each in comparisons if not each.assumptions.looks_normal]
    these_images = f"Cite the factorial ANOVA and Tukey's test for {in_words(normal)}. " if normal else ""
    if others:
        reason = first.why_no_permutation_test
        these_images += f"For {in_words(others)}, too many cells are constant or not normal for Tukey's test"
        these_images += (
            f", and the permutation test is left out: {reason}. " if reason else ": cite the permutation test. "
        )
    these_images += (
        "These treat the repeats as independent, so their p-values are too small for a claim about new images."
    )
    many = (
        "Cite Friedman's test with Nemenyi's critical difference (Demšar 2006)."
        if first.friedman is not None
        else f"No test here supports this: Friedman's test needs {FEWEST_DATASETS} or more complete datasets."
    )
    claims = [("One is better on new images like these", new_images), ("One is better on these images", these_images)]
    if first.paired and results.margins:
        equivalent = (
            "Cite the Bayesian correlated t-test (Benavoli and others 2017) with its margin. A large p-value is no "
            "evidence that two are alike."
        )
        claims.append(("Two are practically the same", equivalent))
    return [*claims, ("One is better on other datasets", many)]
