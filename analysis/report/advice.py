"""Advise which test to cite for each kind of claim, and explain how the tests were computed.

A test that could not be carried out is never recommended.
"""

from collections.abc import Iterator

from analysis.report.claims import any_leak
from analysis.stats.comparison import Comparison
from analysis.stats.friedman import MIN_DATASETS
from analysis.studies.design import is_resampled
from analysis.wording.findings import Finding


def what_to_cite(comparisons: list[Comparison]) -> Iterator[Finding]:
    """Yield each claim that a reader might want to make, with the test that supports it."""
    study = comparisons[0].study
    if any(each.estimates.low.notna().any() for each in comparisons):
        yield Finding("claim_of_score", was_picked=len(study.levels) > 1)
    if len(study.levels) < 2:
        return
    yield Finding("claim_on_new_images", compared=study.compare, advice=_advise_on_new_images(comparisons))
    if comparisons[0].has_repeats:
        yield Finding("claim_on_study_images", compared=study.compare, advice=_advise_on_study_images(comparisons))
    if any(each.has_test for each in comparisons):
        yield Finding("claim_of_equivalence", compared=study.compare)
    has_ranks = any(each.friedman is not None for each in comparisons)
    yield Finding("claim_on_other_datasets", compared=study.compare, has_ranks=has_ranks, needed=MIN_DATASETS)


def _advise_on_new_images(comparisons: list[Comparison]) -> list[Finding]:
    study, conclusions = comparisons[0].study, [each for c in comparisons for each in c.conclusions]
    if not (tested := [each for each in conclusions if each.has_test]):
        obstacles = (obstacle for each in conclusions for obstacle in each.pairs.obstacle)
        reason = next(obstacles, comparisons[0].why_no_paired_test or Finding("results_missing"))
        return [Finding("cite_nothing", reason=reason)]
    if leak := any_leak(study):
        return [Finding("cite_nothing", reason=leak)]
    condition = [Finding("cite_unless_chosen_on")] if study.scored_on_validation else []
    if any(each.from_patients for each in tested):
        return [*condition, Finding("cite_patient_test", is_resampled=any(is_resampled(t.design) for t in tested))]
    if study.repeats_are_seeds:
        return [Finding("cite_nothing_for_seeds")]
    return [*condition, Finding("cite_corrected_test", test_share=study.test_share)]


def _advise_on_study_images(comparisons: list[Comparison]) -> list[Finding]:
    def titles(some: list[Comparison]) -> list[str]:
        return [each.study.short_title(each.metric) for each in some]

    by_tukey = [each for each in comparisons if each.assumptions.looks_normal and each.tukey.pairs.p.notna().any()]
    by_permutation = [each for each in comparisons if each.needs_permutation]
    found = []
    if by_tukey:
        is_unchecked = all(each.assumptions.is_unchecked for each in by_tukey)
        metrics = titles(by_tukey) if len(by_tukey) < len(comparisons) else []
        found.append(Finding("cite_tukey", metrics=metrics, is_unchecked=is_unchecked))
    if not_normal := [each for each in comparisons if not each.assumptions.looks_normal]:
        found.append(Finding("not_normal", metrics=titles(not_normal)))
    if by_permutation:
        found.append(Finding("cite_permutation", metrics=titles(by_permutation)))
    return [*found, Finding("runs_taken_as_independent" if by_tukey or by_permutation else "cite_no_anova")]


def how_computed(comparisons: list[Comparison]) -> Iterator[Finding]:
    """Yield paragraphs that say which question the conclusions answer, and how their intervals were computed."""
    conclusions = [each for comparison in comparisons for each in comparison.conclusions]
    if designs := {each.design for each in conclusions if each.from_patients}:
        yield Finding("computed_from_patients", has_repeats=comparisons[0].has_repeats)
    if any(map(is_resampled, designs)):
        yield Finding("computed_with_factor", has_paired_test=bool(comparisons[0].paired))
    if from_runs := [each for each in conclusions if len(each.pairs) and not each.from_patients]:
        yield Finding("computed_from_runs", for_some=bool(designs), over_seeds=from_runs[0].design == "fixed")
