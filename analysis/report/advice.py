"""Advises which test to cite for each kind of claim. A test that could not be carried out is never recommended."""

from analysis.report.comparison import Comparison
from analysis.report.numbers import join_with_and
from analysis.stats.friedman import MIN_DATASETS

NO_TEST = "No test in this report supports such a claim"


def what_to_cite(comparisons: list[Comparison]) -> list[tuple[str, str]]:
    """Return each claim that a reader might want to make, with advice on which test supports it."""
    compared = comparisons[0].results.compare
    paired_tables = [table for comparison in comparisons for table in comparison.paired.values()]
    has_paired_test = any(table.p.notna().any() for table in paired_tables)
    claims = [
        (f"One {compared} is better on new images like these", _advise_on_new_images(comparisons[0], has_paired_test)),
        (f"One {compared} is better on the images in this study", _advise_on_study_images(comparisons)),
    ]
    if any(table.p_equivalent.notna().any() for table in paired_tables):
        claims.append(
            (
                f"One {compared} is practically equivalent to another",
                "Cite the Bayesian correlated t-test (Benavoli et al. 2017), and state its margin, which is the "
                "largest difference that counts as too small to matter. A large p-value is not evidence of "
                "equivalence.",
            )
        )
    if any(comparison.friedman is not None for comparison in comparisons):
        other_datasets = "Cite Friedman's test with Nemenyi's critical difference (Demšar 2006)."
    else:
        other_datasets = (
            f"{NO_TEST}. Friedman's test needs {MIN_DATASETS} or more datasets with results for every {compared}."
        )
    return [*claims, (f"One {compared} is better on other datasets", other_datasets)]


def _advise_on_new_images(comparison: Comparison, has_paired_test: bool) -> str:
    results = comparison.results
    if not has_paired_test:
        reason = comparison.why_no_paired_test or "no pair has a difference that varies over two or more splits"
        return f"{NO_TEST}, because {reason}."
    if results.repeats_are_seeds:
        return (
            f"{NO_TEST}, because all repeats use the same split and differ only in their random seed. The paired "
            "t-test shows whether, on these images, a difference is larger than the seed alone would cause."
        )
    opening = (
        "Make this claim only if the validation images were not used to choose anything, not even the epoch. In that "
        "case, cite"
        if results.scored_on_validation
        else "Cite"
    )
    return (
        f"{opening} the corrected paired t-test (Nadeau and Bengio 2003) for each dataset, with Holm's adjustment for "
        "multiple comparisons. Repeated random splits of one dataset share most of their images, and only this test "
        f"allows for that. It takes the share of images held out in each split to be {results.test_share:g}. The "
        f"correction is approximate, so a p-value just under {results.alpha:.3g} is weak evidence."
    )


def _advise_on_study_images(comparisons: list[Comparison]) -> str:
    by_tukey = [c for c in comparisons if c.assumptions.looks_normal and c.tukey.pairs.p.notna().any()]
    not_normal = [c.metric for c in comparisons if not c.assumptions.looks_normal]
    by_permutation = [c.metric for c in comparisons if not c.assumptions.looks_normal and c.permutation]
    sentences = []
    if by_tukey:
        metrics = join_with_and([comparison.metric for comparison in by_tukey])
        sentences.append(f"Cite the factorial ANOVA and Tukey's test for {metrics}.")
        if all(comparison.assumptions.is_unchecked for comparison in by_tukey):
            sentences.append(
                "Both assume normally distributed values, and the cells have too few runs to check that, so see "
                "whether the permutation test agrees."
            )
    if not_normal:
        sentences.append(
            f"For {join_with_and(not_normal)}, too many cells have values that are all identical or are not normally "
            "distributed, so Tukey's test cannot be trusted."
        )
    if by_permutation:
        sentences.append(f"Cite the permutation test for {join_with_and(by_permutation)}.")
    if by_tukey or by_permutation:
        sentences.append(
            "These tests treat the repeated runs as independent, so their p-values are too small to support a claim "
            "about new images."
        )
    else:
        sentences.append(f'{NO_TEST}. The section "ANOVA and Tukey\'s test" says why.')
    return " ".join(sentences)
