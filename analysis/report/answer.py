"""The report's opening sentences, computed from the results."""

from collections import Counter

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.report.comparison import Comparison
from analysis.report.health import Finding
from analysis.report.numbers import format_number, join_with_and, p_equals, probability
from analysis.stats.friedman import FEWEST_DATASETS

PRACTICALLY_CERTAIN = 0.95
MOST_NAMES = 6


def answer(comparison: Comparison, health: list[Finding]) -> list[str]:
    """A short paragraph for each dataset, or for all of them if they are many; then the pooled view."""
    datasets = list(comparison.results.by_dataset())
    if len(datasets) < FEWEST_DATASETS or len(comparison.results.levels) == 1:
        paragraphs = [_on_dataset(comparison, dataset) for dataset in datasets]
    else:
        paragraphs = [_over_datasets(comparison, datasets)]
    if len(comparison.results.levels) > 1:
        if reason := comparison.why_no_paired_test:
            paragraphs.append(f"Nothing can be said about new images: {reason}.")
        paragraphs.append(_on_these_images(comparison))
    if warnings := [finding.check.lower() for finding in health if finding.status == "warning"]:
        n_collapsed = comparison.results.runs.get("collapsed", pd.Series()).sum()
        collapsed = f"These figures include {pluralize(n_collapsed, 'run')} that predicted a single class. "
        paragraphs.append(
            f"{collapsed * bool(n_collapsed)}Before citing this, read the health checks on {join_with_and(warnings)}."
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
    verdict = np.select(
        [pairs.p_holm.isna(), pairs.p_holm >= comparison.results.alpha, leads], ["untested", "open", "ahead"], "behind"
    )
    return pairs.assign(verdict=verdict)


def _on_dataset(comparison: Comparison, dataset: str) -> str:
    results, means = comparison.results, comparison.means_on(dataset)
    place, title = f"On {dataset}, " if dataset else "", _title(comparison)
    if means.empty:
        return f"{place or 'Here, '}the runs allow no comparison of {title}."
    best, tied = means.index[0], _tied_for_first(means)
    if len(means) == 1:
        mean = f"{place}{best} has a mean {title} of {format_number(means.iloc[0])}"
        if pooled := [factor for factor in results.factors_within_dataset if results.runs[factor].nunique() > 1]:
            return f"{mean}, pooled over {join_with_and(pooled)}. To compare those, use --compare {pooled[0]}."
        return f"{mean}, and there is nothing to compare it with."
    lead = _lead(comparison, tied, results.by_dataset()[dataset], f" {title} ({format_number(means.iloc[0])})")
    sentences = [f"{place}{lead}."]
    if dataset not in comparison.paired:
        return sentences[0]

    pairs = _verdicts(comparison, dataset, best)
    subject, n_splits = "It" if len(tied) == 1 else best, results.by_dataset()[dataset][results.split].nunique()
    scope = "across seeds on this one split" if results.repeats_are_seeds else "on new images of this kind"
    if results.scored_on_validation and not results.repeats_are_seeds:
        scope = "on validation parts like these"
    for verdict, rivals in pairs.groupby("verdict"):
        names, nearest = join_with_and(list(rivals.index), MOST_NAMES), rivals.iloc[0]
        fewer = f", on only {nearest.splits:.0f} of {n_splits} splits" if nearest.splits < n_splits else ""
        evidence = (
            f"({f'against {nearest.name}: ' if len(rivals) > 1 else ''}{format_number(nearest.difference, signed=True)}, "
            f"{results.confidence} interval {format_number(nearest.low)} to {format_number(nearest.high)}, "
            f"adjusted {p_equals(nearest.p_holm)}{fewer})"
        )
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
            f"It is practically equivalent to {join_with_and(list(alike.index), MOST_NAMES)}: "
            f"within {alike.margin.iloc[0]:g}, with probability {probability(alike.p_equivalent.min())} or more."
        )
    return " ".join(sentences)


def _title(comparison: Comparison) -> str:
    return "validation " * comparison.results.scored_on_validation + comparison.title


def _tied_for_first(best_first: pd.Series) -> list[str]:
    return list(best_first.index[np.isclose(best_first, best_first.iloc[0], rtol=1e-12, atol=0)])


def _lead(comparison: Comparison, leaders: list[str], runs: pd.DataFrame, of_what: str = "") -> str:
    """A pooled lead can hide that the level is behind in most parts of the design, so those are counted too."""
    if len(leaders) > 1:
        return f"{join_with_and(leaders)} share the best mean{of_what}"
    results, (leader,) = comparison.results, leaders
    lead = f"{leader} has the best mean{of_what}"
    if not (factors := [factor for factor in results.factors if runs[factor].nunique() > 1]):
        return lead
    means = runs.groupby([*factors, results.compare])[comparison.metric].mean().unstack()
    means = (results.sign(comparison.metric) * means).round(12)
    margins = (means[leader] - means.drop(columns=leader).max(axis=1)).dropna()
    parts = f"{factors[0]}s" if len(factors) == 1 else f"({', '.join(factors)}) cells"
    if not (wins := (margins > 0).sum()):
        return f"{lead}, though not in any one of the {len(margins)} {parts}"
    return f"{lead}, and the best in {wins} of the {len(margins)} {parts}"


def _over_datasets(comparison: Comparison, datasets: list[str]) -> str:
    title, ranks = _title(comparison), comparison.friedman
    firsts = {name: _tied_for_first(means) for name in datasets if len(means := comparison.means_on(name)) > 1}
    winner_on = {name: leaders[0] for name, leaders in firsts.items() if len(leaders) == 1}
    if not winner_on:
        return f"On no dataset does one {comparison.results.compare} have a better mean {title} than another."
    if ranks is None:
        leaders = [Counter(winner_on.values()).most_common(1)[0][0]]
        sentences = [
            f"Fewer than {FEWEST_DATASETS} datasets have every {comparison.results.compare}, so none is ranked."
        ]
    else:
        top, leaders = ranks.iloc[-1], _tied_for_first(ranks.set_index("level").mean_rank[::-1])
        have = f"{join_with_and(leaders)} {'has' if len(leaders) == 1 else 'share'}"
        sentences = [f"Over {top.datasets} datasets, {have} the best mean rank by {title} ({top.mean_rank:.2f})."]
        if top.p >= comparison.results.alpha:
            sentences.append(f"Friedman's test finds no difference among the ranks ({p_equals(top.p)}).")
        else:
            sentences.append(
                f"The ranks differ (Friedman, {p_equals(top.p)}), and Nemenyi's test {_verdict(ranks, leaders)}."
            )
    for leader in leaders:
        won = [dataset for dataset, winner in winner_on.items() if winner == leader]
        sentence = f"{leader} alone has the best mean on {pluralize(len(won), 'dataset')}"
        if comparison.paired:
            clear = sum((_verdicts(comparison, dataset, leader).verdict == "ahead").all() for dataset in won)
            sentence += f", and on {clear} of those the paired test puts it ahead of all others"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _verdict(groups: pd.DataFrame, leaders: list[str]) -> str:
    alike = [level for level in _alongside_best(groups) if level not in leaders]
    them = "it" if len(leaders) == 1 else "them"
    if len(leaders) == len(groups):
        return "finds no difference"
    return (
        f"does not separate {them} from {join_with_and(alike, MOST_NAMES)}"
        if alike
        else f"puts {them} ahead of all others"
    )


def _alongside_best(groups: pd.DataFrame) -> list[str]:
    best = set(groups.subsets.iloc[-1].split())
    return [row.level for row in groups.iloc[-2::-1].itertuples() if best & set(row.subsets.split())]


def _on_these_images(comparison: Comparison) -> str:
    test, groups, scope = "Tukey's test", comparison.tukey.ranking, ""
    if not comparison.assumptions.looks_normal and comparison.permutation is not None:
        test, groups = "the permutation test", comparison.permutation.ranking
        scope = comparison.permutation_scope and f", and only{comparison.permutation_scope}"
    if groups.empty or not groups.subsets.iloc[-1]:
        return " ".join(["Tukey's test could not be made.", *comparison.caveats])
    pooled = [factor for factor in comparison.model.factors if factor != comparison.results.compare]
    start = "On these very images" + (f", pooled over {join_with_and(pooled)}" if pooled else "")
    leaders = _tied_for_first(groups.set_index("level")["mean"][::-1])
    return f"{start}{scope}, {_lead(comparison, leaders, comparison.results.runs)}; {test} {_verdict(groups, leaders)}."
