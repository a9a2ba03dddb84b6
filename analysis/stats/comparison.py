"""Run every statistical test that a study allows for one metric, and say why any other is left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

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
from analysis.wording.findings import Finding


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
        return estimates_table(self.evidence, self.metric, self.study.alpha, list(self.study.varied))

    @cached_property
    def conclusions(self) -> list[Conclusion]:
        """Return what each test set says about new patients, from the answers for single images where possible."""
        study, drawn = self.study, []
        measured = set(self.estimates.dataset)
        for dataset in study.by_dataset():
            if dataset in measured:
                drawn += [
                    from_patients(study, self.metric, evidence, self.estimates)
                    for evidence in self.evidence
                    if evidence.dataset == dataset
                ]
            else:
                drawn.append(from_runs(study, dataset, self.means_on(dataset), self.paired.get(dataset)))
        return adjust_together(drawn, study.focus)

    def conclusion_on(self, dataset: str, part: str) -> Conclusion | None:
        return next((each for each in self.conclusions if (each.dataset, each.part) == (dataset, part)), None)

    def better_first(self, pairs: pd.DataFrame, dataset: str | None = None, part: str | None = None) -> pd.DataFrame:
        """Turn each pair so that `a` leads on the lead metric: on one test set, on a dataset's first, or overall.

        The page shows every difference in this direction, whatever its metric and its test. If the study has a focus,
        only its pairs are kept, with the focus as `a` and its own variants last.
        """
        lead = self.lead or self
        rankings = (
            each.scores.index for each in lead.conclusions if each.dataset == dataset and part in (None, each.part)
        )
        ranking = dict.fromkeys([*next(rankings, []), *lead.tukey.ranking.level[::-1], *self.study.levels])
        if (focus := self.study.focus) is None:
            return in_order(pairs, list(ranking))
        others = sorted((level for level in ranking if level != focus.name), key=focus.variants.__contains__)
        return in_order(pairs[(pairs.a == focus.name) | (pairs.b == focus.name)], [focus.name, *others])

    def why_no_value(self, dataset: str, part: str) -> Finding:
        """Say why no level has a score on a test set."""
        own = [each for each in self.evidence if (each.dataset, each.part) == (dataset, part)]
        return Finding("images_of_one_grade" if own and own[0].has_one_grade else "results_missing")

    @property
    def rests_on_patients(self) -> bool:
        return all(conclusion.from_patients for conclusion in self.conclusions)

    @property
    def has_repeats(self) -> bool:
        """Return False if each method is one trained model, which leaves the tests over runs nothing to work with."""
        return not (self.evidence and all(evidence.design == "one_model" for evidence in self.evidence))

    @property
    def has_test(self) -> bool:
        """Whether any pair of levels could be tested on new images."""
        return any(conclusion.has_test for conclusion in self.conclusions)

    @cached_property
    def model(self) -> FactorialModel:
        return FactorialModel(self.study.runs, self.metric, self.study.all_factors)

    @cached_property
    def anova_model(self) -> FactorialModel:
        """The model of the runs of every condition. `model` has only those of this one."""
        whole = self.study.part_of
        return FactorialModel(whole.runs, self.metric, whole.all_factors) if whole else self.model

    @cached_property
    def anova(self) -> pd.DataFrame:
        return self.anova_model.anova(self.study.options.ss_type)

    @cached_property
    def tukey(self) -> Tukey:
        return tukey(self.model, self.study.compare, self.study.sign(self.metric) < 0, self.study.alpha)

    @cached_property
    def tukey_within(self) -> dict[tuple[str, ...], Tukey]:
        """Run Tukey's test within each dataset, and then within each combination of the other factors.

        Each test has its own error term, because variances differ between datasets and between architectures. A key
        holds one level for each of `study.factors`, with "" for a factor that is pooled.
        """
        study, tests = self.study, {}
        for scope in dict.fromkeys([tuple(filter(None, [study.dataset])), tuple(study.factors)]):
            for levels, runs in study.runs.groupby(list(scope), sort=False) if scope else []:
                level_of = dict(zip(scope, levels, strict=True))
                key = tuple(level_of.get(factor, "") for factor in study.factors)
                if len(runs) == len(study.runs):
                    tests[key] = self.tukey
                else:
                    model = FactorialModel(runs, self.metric, study.all_factors)
                    tests[key] = tukey(model, study.compare, study.sign(self.metric) < 0, study.alpha)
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
        study = self.study
        if self.why_no_paired_test:
            return {}
        share, margin = 0.0 if study.repeats_are_seeds else study.test_share, study.metrics[self.metric].margin
        return {
            dataset: paired.paired_tests(
                self._scores(runs), self._levels, share or 0.0, study.sign(self.metric), margin, study.alpha
            )
            for dataset, runs in study.by_dataset().items()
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

    @property
    def needs_permutation(self) -> bool:
        """Whether the permutation test takes the place of Tukey's, whose assumptions have failed."""
        return not self.assumptions.looks_normal and self.permutation is not None

    @property
    def on_study_images(self) -> Tukey:
        """The test that says which levels differ on the study's own images."""
        return self.permutation if self.needs_permutation and self.permutation else self.tukey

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
    def why_no_paired_test(self) -> Finding | None:
        if self._why_unpaired or self.study.repeats_are_seeds or self.study.test_share:
            return self._why_unpaired
        return Finding("overlap_unknown")

    @property
    def why_no_permutation_test(self) -> Finding | None:
        if self._why_unpaired or len(self._complete_blocks) > 1:
            return self._why_unpaired
        return Finding("too_few_blocks", compared=self.study.compare)

    @property
    def permutation_scope(self) -> Finding | None:
        """Describe the runs that the permutation test used, if missing runs kept some out."""
        study = self.study
        factors = [*study.factors, *filter(None, [study.split])]
        n_used, n_blocks = len(self._complete_blocks), study.runs.dropna(subset=self.metric).groupby(factors).ngroups
        if n_used == n_blocks:
            return None
        factors = study.varying(factors)
        return Finding("complete_blocks", used=n_used, blocks=n_blocks, factors=factors, compared=study.compare)

    @property
    def caveats(self) -> list[Finding]:
        """Say how the ANOVA and Tukey's test dealt with missing or constant results."""
        model, compared, factors, found = self.model, self.study.compare, self.study.cell_factors, []
        if model.empty_cells:
            strata = int(model.marginal_means(compared)["strata"].max())
            found.append(
                Finding("empty_cells", empty=model.empty_cells, strata=strata, factors=factors, compared=compared)
            )
        elif not model.balanced:
            found.append(Finding("unbalanced_cells", factors=factors))
        if not self.anova_model.residual_df:
            found.append(Finding("no_error_term"))
        elif self.anova_model.unreplicated:
            found.append(Finding("unreplicated_cells", factors=self.study.whole.cell_factors))
        if self.anova_model.residual_df and not self.anova_model.residual_sum_sq:
            found.append(Finding("no_error_variance"))
        return found

    @property
    def _why_unpaired(self) -> Finding | None:
        if len(self._levels) < 2:
            return Finding("only_one_level", compared=self.study.compare)
        if self.study.compare == self.study.dataset_column:
            return Finding("datasets_unpaired")
        return Finding("split_unknown") if self.study.split is None else None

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
        study = self.study
        runs = study.runs[[*study.all_factors, self.metric]].dropna(subset=self.metric)
        if has_more_cells := bool(study.varying(study.factors)):
            scope = [factor for factor in kept if factor != study.compare]
            n_levels = runs.groupby(scope)[study.compare].transform("nunique") if scope else len(self._levels)
            runs = runs[runs.groupby(study.factors)[study.compare].transform("nunique") == n_levels]
        pooled = runs.groupby(kept, sort=False)[self.metric].agg(n="count", mean="mean", sd="std")
        if not has_more_cells:
            return pooled
        pooled["mean"] = (
            runs.groupby(study.all_factors, sort=False)[self.metric].mean().groupby(kept, sort=False).mean()
        )
        return pooled
