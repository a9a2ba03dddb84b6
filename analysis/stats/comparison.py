"""Runs every statistical test that the results allow for one metric, and explains why any other is left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.stats import friedman, paired, permutation
from analysis.stats.anova import FactorialModel
from analysis.stats.assumptions import Assumptions, check_assumptions
from analysis.stats.conclusions import (
    Conclusion,
    adjust_together,
    estimates_table,
    from_patients,
    from_runs,
    in_order,
)
from analysis.stats.evidence import Evidence
from analysis.stats.tukey import Tukey, subset_labels, tukey
from analysis.studies.study import Study
from analysis.wording.numbers import name_combinations


@dataclass(frozen=True)
class Comparison:
    """The comparison of the levels (usually the methods) on one metric. Each test is computed when first used."""

    study: Study
    metric: str
    evidence: Sequence[Evidence] = ()  # from the runs' answers for single images, if those are known
    lead: "Comparison | None" = None  # that of the report's lead metric, unless this is it
    under_shared_rule: "Comparison | None" = None  # for the lead metric's, if the methods' decision rules differ

    @property
    def title(self) -> str:
        return self.study.title(self.metric)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Return each cell's score with its patient-level interval. It is empty if that cannot be computed."""
        return estimates_table(self.evidence, self.metric, self.study.alpha)

    @cached_property
    def conclusions(self) -> list[Conclusion]:
        """Return what each test set says about new patients, from the answers for single images where possible."""
        results, drawn = self.study, []
        measured = set(self.estimates.dataset)
        for dataset in results.by_dataset():
            if dataset in measured:
                drawn += [
                    from_patients(results, self.metric, evidence, self.estimates)
                    for evidence in self.evidence
                    if evidence.dataset == dataset
                ]
            else:
                drawn.append(from_runs(results, dataset, self.means_on(dataset), self.paired.get(dataset)))
        return adjust_together(drawn)

    def better_first(self, pairs: pd.DataFrame, dataset: str | None = None, part: str | None = None) -> pd.DataFrame:
        """Turn each pair so that `a` leads on the lead metric: on one test set, on a dataset's first, or overall.

        The page shows every difference in this direction, whatever its metric and its test.
        """
        lead = self.lead or self
        rankings = (
            each.scores.index for each in lead.conclusions if each.dataset == dataset and part in (None, each.part)
        )
        ranking = dict.fromkeys([*next(rankings, []), *lead.tukey.ranking.level[::-1], *self.study.levels])
        return in_order(pairs, list(ranking))

    def why_no_value(self, dataset: str, part: str) -> str:
        """Say why no level has a score on a test set, in words that follow "because"."""
        own = [each for each in self.evidence if (each.dataset, each.part) == (dataset, part)]
        has_one_grade = own and own[0].has_one_grade
        return "all its images have the same grade" if has_one_grade else "too many results are missing"

    @property
    def rests_on_patients(self) -> bool:
        return all(conclusion.from_patients for conclusion in self.conclusions)

    @property
    def has_repeats(self) -> bool:
        """Return False if each method is one trained model, which leaves the tests over runs nothing to work with."""
        return not (self.evidence and all(evidence.design == "one_model" for evidence in self.evidence))

    @cached_property
    def model(self) -> FactorialModel:
        return FactorialModel(self.study.runs, self.metric, self.study.all_factors)

    @cached_property
    def anova(self) -> pd.DataFrame:
        return self.model.anova(self.study.options.ss_type)

    @cached_property
    def tukey(self) -> Tukey:
        return tukey(self.model, self.study.compare, self.study.sign(self.metric) < 0, self.study.alpha)

    @cached_property
    def tukey_within(self) -> dict[tuple[str, ...], Tukey]:
        """Run Tukey's test within each dataset, and then within each combination of the other factors.

        Each test has its own error term, because variances differ between datasets and between architectures. A key
        holds one level for each of `results.factors`, with "" for a factor that is pooled.
        """
        results, tests = self.study, {}
        for scope in dict.fromkeys([tuple(filter(None, [results.dataset])), tuple(results.factors)]):
            for levels, runs in results.runs.groupby(list(scope), sort=False) if scope else []:
                level_of = dict(zip(scope, levels, strict=True))
                model = FactorialModel(runs, self.metric, results.all_factors)
                key = tuple(level_of.get(factor, "") for factor in results.factors)
                tests[key] = tukey(model, results.compare, results.sign(self.metric) < 0, results.alpha)
        return tests

    @cached_property
    def assumptions(self) -> Assumptions:
        return check_assumptions(self.study.runs, self.metric, self.study.all_factors)

    @cached_property
    def by_cell(self) -> pd.DataFrame:
        """Return the number of runs, the mean and the standard deviation of each cell."""
        cells = self.study.runs.groupby(self.study.all_factors, sort=False)[self.metric]
        return cells.agg(n="count", mean="mean", sd="std")

    @cached_property
    def by_dataset(self) -> pd.DataFrame:
        return self._pooled([*filter(None, [self.study.dataset]), self.study.compare])

    @cached_property
    def by_level(self) -> pd.DataFrame:
        return self._pooled([self.study.compare])

    def means_on(self, dataset: str) -> pd.Series:
        """Return the levels' means on one dataset, best first."""
        means = self.by_dataset["mean"]
        if self.study.dataset:
            means = means[means.index.get_level_values(0) == dataset].droplevel(0)
        return means.dropna().sort_values(ascending=self.study.sign(self.metric) < 0, kind="stable")

    @cached_property
    def paired(self) -> dict[str, pd.DataFrame]:
        """Return the paired tests of all pairs of levels, by dataset. It is empty if runs cannot be paired."""
        results = self.study
        if self.why_no_paired_test:
            return {}
        share, margin = 0.0 if results.repeats_are_seeds else results.test_share, results.metrics[self.metric].margin
        return {
            dataset: paired.paired_tests(
                self._scores(runs), self._levels, share or 0.0, results.sign(self.metric), margin, results.alpha
            )
            for dataset, runs in results.by_dataset().items()
        }

    @cached_property
    def permutation(self) -> Tukey | None:
        """Run the permutation test. Like Tukey's test, it gives the pairs and the subsets that follow from them."""
        if self.why_no_permutation_test:
            return None
        pairs = permutation.permutation_test(self._complete_blocks, self._levels)
        means = pd.Series(self._complete_blocks.mean(axis=0), self._levels)
        means = means.sort_values(ascending=self.study.sign(self.metric) > 0, kind="stable")
        differing = pairs[pairs.p < self.study.alpha]
        positions = zip(means.index.get_indexer(differing.a), means.index.get_indexer(differing.b), strict=True)
        subsets = subset_labels(len(means), positions)
        return Tukey(pairs, pd.DataFrame({"level": means.index, "mean": means.to_numpy(), "subsets": subsets}))

    @cached_property
    def friedman(self) -> pd.DataFrame | None:
        """Run Friedman's test on the datasets that have every level, or return None if they are too few."""
        if self.study.dataset is None or len(self._levels) < 2 or self.by_dataset.empty:
            return None
        means = self.by_dataset["mean"].unstack().reindex(columns=self._levels).dropna()
        return (
            friedman.friedman(means, self.study.sign(self.metric), self.study.alpha)
            if len(means) >= friedman.MIN_DATASETS
            else None
        )

    @property
    def why_no_paired_test(self) -> str | None:
        """Return the reason, worded to follow "because", or None if the test can be made."""
        if self._why_unpaired or self.study.repeats_are_seeds or self.study.test_share:
            return self._why_unpaired
        return (
            "the overlap between splits is unknown. Use --test-share to give the share of images that each split "
            "holds out for testing, or --repeats seeds if the repeats differ only in their random seed"
        )

    @property
    def why_no_permutation_test(self) -> str | None:
        """Return the reason, worded to follow "because", or None if the test can be made."""
        if self._why_unpaired or len(self._complete_blocks) > 1:
            return self._why_unpaired
        return f"fewer than two splits have a run for every {self.study.compare}"

    @property
    def permutation_scope(self) -> str:
        """Describe the runs that the permutation test used. The text is empty unless missing runs kept some out."""
        runs = self.study.runs[self.study.runs[self.metric].notna()]
        block_factors = [*self.study.factors, *filter(None, [self.study.split])]
        n_used, n_blocks = len(self._complete_blocks), runs.groupby(block_factors).ngroups
        return (
            f"the {n_used} of {n_blocks} {name_combinations(block_factors)} that have a run for every "
            f"{self.study.compare}"
            if n_used < n_blocks
            else ""
        )

    @property
    def caveats(self) -> list[str]:
        """Return a new list of notes on how the ANOVA and Tukey's test dealt with missing or constant results."""
        model, compare, notes = self.model, self.study.compare, []
        cells = name_combinations(self.study.all_factors)
        if model.empty_cells:
            strata = int(model.marginal_means(compare)["strata"].max())
            notes.append(
                f"There are no results for {model.empty_cells:,} of the {cells}, so the ANOVA uses type II sums of "
                "squares. The overall means and Tukey's test "
                + (
                    f"use only the {pluralize(strata, 'combination')} of the other factors in which every {compare} "
                    "has results."
                    if strata
                    else f"are left out, because no combination of the other factors has results for every {compare}."
                )
            )
        elif not model.balanced:
            notes.append(
                f"The {cells} have different numbers of runs. Each of them counts once in an overall mean, however "
                "many runs it has. Tukey's test is used in its Tukey-Kramer form, which allows for unequal numbers."
            )
        if not model.residual_df:
            notes.append(
                f"Each of the {cells} has only one run, so the random variation between runs cannot be estimated and "
                "no test can be carried out."
            )
        elif model.unreplicated:
            notes.append(
                f"Each of the {cells} has only one run, so the ANOVA estimates random variation (its error term) from "
                "the interaction of all the factors."
            )
        if model.residual_df and not model.residual_sum_sq:
            notes.append(
                "The results show no random variation (the error variance is zero), so neither the ANOVA nor Tukey's "
                "test can be carried out."
            )
        return notes

    @property
    def _why_unpaired(self) -> str | None:
        if len(self._levels) < 2:
            return f"there is only one {self.study.compare}"
        if self.study.compare == self.study.dataset_column:
            return "runs on different datasets cannot be paired"
        return (
            "no column says which runs share a split. If the file has such a column, name it with --split"
            if self.study.split is None
            else None
        )

    @cached_property
    def _levels(self) -> list[str]:
        """Return the levels that have at least one value for the metric."""
        return self.model.levels[self.study.compare]

    @cached_property
    def _complete_blocks(self) -> np.ndarray:
        """Return the scores as blocks x levels, without the blocks that lack a run.

        A block is one split of one dataset with one architecture.
        """
        blocks = np.vstack(
            [self._scores(runs).reshape(-1, len(self._levels)) for runs in self.study.by_dataset().values()]
        )
        return blocks[np.isfinite(blocks).all(axis=1)]

    def _scores(self, runs: pd.DataFrame) -> np.ndarray:
        """Return one dataset's scores as splits x architectures x levels, with NaN for a missing run.

        Splits and architectures are sorted, so that their order does not depend on the order of the rows.
        """
        runs, other_factors = runs[runs[self.metric].notna()], self.study.factors_within_dataset
        split = pd.factorize(runs[self.study.split], sort=True)[0]
        architecture = (
            runs.groupby(other_factors).ngroup().to_numpy() if other_factors else np.zeros(len(runs), dtype=int)
        )
        scores = np.full((split.max(initial=0) + 1, architecture.max(initial=0) + 1, len(self._levels)), np.nan)
        scores[split, architecture, pd.Index(self._levels).get_indexer(runs[self.study.compare])] = runs[self.metric]
        return scores

    def _pooled(self, kept: list[str]) -> pd.DataFrame:
        """Return the number of runs, the mean and the standard deviation, pooled over all factors but `kept`.

        These are the means that Tukey's test compares. Each cell counts once, and a combination of the other factors
        counts only if every level has a run in it.
        """
        results = self.study
        runs = results.runs[results.runs[self.metric].notna()]
        if results.factors:
            scope = [factor for factor in kept if factor != results.compare]
            n_levels = runs.groupby(scope)[results.compare].transform("nunique") if scope else len(self._levels)
            runs = runs[runs.groupby(results.factors)[results.compare].transform("nunique") == n_levels]
        pooled = runs.groupby(kept, sort=False)[self.metric].agg(n="count", mean="mean", sd="std")
        pooled["mean"] = (
            runs.groupby(results.all_factors, sort=False)[self.metric].mean().groupby(kept, sort=False).mean()
        )
        return pooled
