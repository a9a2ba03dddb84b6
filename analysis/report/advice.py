"""Which test to cite for each kind of claim, and why. A test that could not be made is never recommended."""

from analysis.report.comparison import Comparison
from analysis.report.numbers import join_with_and
from analysis.stats.friedman import FEWEST_DATASETS

NONE = "No test here supports this"


def what_to_cite(comparisons: list[Comparison]) -> list[tuple[str, str]]:
    pairs = [table for each in comparisons for table in each.paired.values()]
    claims = [
        ("One is better on new images like these", _new_images(comparisons[0], any(t.p.notna().any() for t in pairs))),
        ("One is better on these images", _these_images(comparisons)),
    ]
    if any(table.p_equivalent.notna().any() for table in pairs):
        advice = "Cite the Bayesian correlated t-test (Benavoli and others 2017) with its margin."
        claims.append(("Two are practically the same", f"{advice} A large p-value is no evidence that two are alike."))
    if any(each.friedman is not None for each in comparisons):
        other_datasets = "Cite Friedman's test with Nemenyi's critical difference (Demšar 2006)."
    else:
        other_datasets = f"{NONE}: Friedman's test needs {FEWEST_DATASETS} or more complete datasets."
    return [*claims, ("One is better on other datasets", other_datasets)]


def _new_images(comparison: Comparison, tested: bool) -> str:
    results = comparison.results
    if not tested:
        return f"{NONE}: {comparison.why_no_paired_test or 'no difference varies over two or more splits'}."
    if results.repeats_are_seeds:
        return (
            f"{NONE}, since the repeats are seeds on one fixed split. The paired t-test shows whether a difference "
            "exceeds what the seed alone would cause, on these images."
        )
    caution = (
        "Only if the validation images chose nothing, not even the epoch: cite"
        if results.scored_on_validation
        else "Cite"
    )
    return (
        f"{caution} the corrected paired t-test (Nadeau and Bengio 2003), per dataset, with Holm's adjustment. "
        "Repeated holdouts share most of their images, and only this test allows for that. It uses a test share of "
        f"{results.test_share:g}. The correction is approximate, so a p-value just under "
        f"{results.alpha:.3g} is weak evidence."
    )


def _these_images(comparisons: list[Comparison]) -> str:
    by_tukey = [each for each in comparisons if each.assumptions.looks_normal and each.tukey.pairs.p.notna().any()]
    not_normal = [each for each in comparisons if not each.assumptions.looks_normal]
    by_permutation = [each for each in not_normal if each.permutation]

    def names(chosen: list[Comparison]) -> str:
        return join_with_and([each.metric for each in chosen])

    sentences = []
    if by_tukey:
        sentences.append(f"Cite the factorial ANOVA and Tukey's test for {names(by_tukey)}.")
        if all(each.assumptions.is_unchecked for each in by_tukey):
            sentences.append(
                "The cells are too small to check that they are normal, so see if the permutation test agrees."
            )
    if not_normal:
        sentences.append(f"For {names(not_normal)}, too many cells are constant or not normal for Tukey's test.")
    if by_permutation:
        sentences.append(f"Cite the permutation test for {names(by_permutation)}.")
    if by_tukey or by_permutation:
        sentences.append(
            "These treat the repeats as independent, so their p-values are too small for a claim about new images."
        )
    else:
        sentences.append(f"{NONE}; the section on the ANOVA says why.")
    return " ".join(sentences)
