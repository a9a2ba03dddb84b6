"""Every test of one metric that the results allow, and the reason for each that they do not."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.results.results import Results
from analysis.stats import friedman, paired, permutation
from analysis.stats.anova import FactorialModel
from analysis.stats.assumptions import Assumptions, check_assumptions
from analysis.stats.tukey import Tukey, subset_labels, tukey


@dataclass(frozen=True)
class Comparison:
    results: Results
    metric: str

    @property
    def title(self) -> str:
        return self.results.title(self.metric)

    @cached_property
    def model(self) -> FactorialModel:
        return FactorialModel(self.results.runs, self.metric, self.results.all_factors)

    @cached_property
    def anova(self) -> pd.DataFrame:
        return self.model.anova(self.results.ss_type)

    @cached_property
    def tukey(self) -> Tukey:
        return tukey(self.model, self.results.compare, self.results.sign(self.metric) < 0, self.results.alpha)

    @cached_property
    def tukey_within(self) -> dict[tuple[str, ...], Tukey]:
        """For each dataset, then each (dataset, architecture), on its own error term: variances differ among them."""
        results, found = self.results, {}
        for scope in dict.fromkeys([tuple(filter(None, [results.dataset])), tuple(results.factors)]):
            for levels, runs in results.runs.groupby(list(scope), sort=False) if scope else []:
                level_of = dict(zip(scope, levels, strict=True))
                model = FactorialModel(runs, self.metric, results.all_factors)
                key = tuple(level_of.get(factor, "") for factor in results.factors)
                found[key] = tukey(model, results.compare, results.sign(self.metric) < 0, results.alpha)
        return found

    @cached_property
    def assumptions(self) -> Assumptions:
        return check_assumptions(self.results.runs, self.metric, self.results.all_factors)

    @cached_property
    def by_cell(self) -> pd.DataFrame:
        cells = self.results.runs.groupby(self.results.all_factors, sort=False)[self.metric]
        return cells.agg(n="count", mean="mean", sd="std")

    @cached_property
    def by_dataset(self) -> pd.DataFrame:
        return self._pooled([*filter(None, [self.results.dataset]), self.results.compare])

    @cached_property
    def by_level(self) -> pd.DataFrame:
        return self._pooled([self.results.compare])

    def means_on(self, dataset: str) -> pd.Series:
        """The levels' means on one dataset, best first."""
        means = self.by_dataset["mean"]
        if self.results.dataset:
            means = means[means.index.get_level_values(0) == dataset].droplevel(0)
        return means.dropna().sort_values(ascending=self.results.sign(self.metric) < 0, kind="stable")

    @cached_property
    def paired(self) -> dict[str, pd.DataFrame]:
        results = self.results
        if self.why_no_paired_test:
            return {}
        share, margin = 0.0 if results.repeats_are_seeds else results.test_share, results.margins.get(self.metric)
        return {
            dataset: paired.paired_tests(
                self._scores(runs), self._levels, share or 0.0, results.sign(self.metric), margin, results.alpha
            )
            for dataset, runs in results.by_dataset().items()
        }

    @cached_property
    def permutation(self) -> Tukey | None:
        """In the shape of Tukey's result: the pairs, and the subsets that follow from them."""
        if self.why_no_permutation_test:
            return None
        pairs = permutation.permutation_test(self._complete_blocks, self._levels)
        means = pd.Series(self._complete_blocks.mean(axis=0), self._levels)
        means = means.sort_values(ascending=self.results.sign(self.metric) > 0, kind="stable")
        differing = pairs[pairs.p < self.results.alpha]
        places = zip(means.index.get_indexer(differing.a), means.index.get_indexer(differing.b), strict=True)
        subsets = subset_labels(len(means), places)
        return Tukey(pairs, pd.DataFrame({"level": means.index, "mean": means.to_numpy(), "subsets": subsets}))

    @cached_property
    def friedman(self) -> pd.DataFrame | None:
        if self.results.dataset is None or len(self._levels) < 2 or self.by_dataset.empty:
            return None
        means = self.by_dataset["mean"].unstack().reindex(columns=self._levels).dropna()
        return (
            friedman.friedman(means, self.results.sign(self.metric), self.results.alpha)
            if len(means) >= friedman.FEWEST_DATASETS
            else None
        )

    @property
    def why_no_paired_test(self) -> str | None:
        if self._why_unpaired or self.results.repeats_are_seeds or self.results.test_share:
            return self._why_unpaired
        return "the overlap between splits is unknown; give --test-share, or --repeats seeds"

    @property
    def why_no_permutation_test(self) -> str | None:
        if self._why_unpaired or len(self._complete_blocks) > 1:
            return self._why_unpaired
        return f"fewer than two splits have a run for every {self.results.compare}"

    @property
    def permutation_scope(self) -> str:
        """Empty unless missing runs kept some splits out of the permutation test."""
        runs = self.results.runs[self.results.runs[self.metric].notna()]
        used, there = len(self._complete_blocks), runs.groupby([*self.results.factors, self.results.split]).ngroups
        return f" on the {used} of {there} splits that have every {self.results.compare}" if used < there else ""

    @property
    def caveats(self) -> list[str]:
        """How gaps in the design were handled."""
        model, compare, found = self.model, self.results.compare, []
        if model.empty_cells:
            strata = int(model.marginal_means(compare)["strata"].max())
            found.append(
                f"No run in {pluralize(model.empty_cells, 'cell')}, so sums of squares are of type II. Pooled means and "
                + (
                    f"Tukey's test use only the {pluralize(strata, 'combination')} of factors with every {compare}."
                    if strata
                    else f"Tukey's test are left out: no combination of the other factors has every {compare}."
                )
            )
        elif not model.balanced:
            found.append(
                "Cells differ in size, so means are marginal (each cell counts once) and Tukey's test is Kramer's."
            )
        if not model.residual_df:
            found.append("There is one run per cell and nothing to estimate the error from, so no test can be made.")
        elif model.unreplicated:
            found.append("There is one run per cell, so the highest interaction serves as the error term.")
        if model.residual_df and not model.residual_sum_sq:
            found.append("The error variance is zero, so neither the ANOVA nor Tukey's test can be made.")
        return found

    @property
    def _why_unpaired(self) -> str | None:
        if len(self._levels) < 2:
            return f"there is only one {self.results.compare}"
        if self.results.compare == self.results.dataset_column:
            return "runs on different datasets cannot be paired"
        return "no column says which runs share a split; name it with --split" if self.results.split is None else None

    @cached_property
    def _levels(self) -> list[str]:
        """Those for which the metric exists at all."""
        return self.model.levels[self.results.compare]

    @cached_property
    def _complete_blocks(self) -> np.ndarray:
        blocks = np.vstack(
            [self._scores(runs).reshape(-1, len(self._levels)) for runs in self.results.by_dataset().values()]
        )
        return blocks[np.isfinite(blocks).all(axis=1)]

    def _scores(self, runs: pd.DataFrame) -> np.ndarray:
        """Splits x architectures x levels on one dataset, in an order that the order of rows does not change."""
        runs, inner = runs[runs[self.metric].notna()], self.results.factors_within_dataset
        split = pd.factorize(runs[self.results.split], sort=True)[0]
        cell = runs.groupby(inner).ngroup().to_numpy() if inner else np.zeros(len(runs), dtype=int)
        scores = np.full((split.max(initial=0) + 1, cell.max(initial=0) + 1, len(self._levels)), np.nan)
        scores[split, cell, pd.Index(self._levels).get_indexer(runs[self.results.compare])] = runs[self.metric]
        return scores

    def _pooled(self, kept: list[str]) -> pd.DataFrame:
        """The means that Tukey's test compares: each cell counts once, and only where every level has one."""
        results = self.results
        runs = results.runs[results.runs[self.metric].notna()]
        if results.factors:
            scope = [factor for factor in kept if factor != results.compare]
            wanted = runs.groupby(scope)[results.compare].transform("nunique") if scope else len(self._levels)
            runs = runs[runs.groupby(results.factors)[results.compare].transform("nunique") == wanted]
        pooled = runs.groupby(kept, sort=False)[self.metric].agg(n="count", mean="mean", sd="std")
        pooled["mean"] = (
            runs.groupby(results.all_factors, sort=False)[self.metric].mean().groupby(kept, sort=False).mean()
        )
        return pooled
