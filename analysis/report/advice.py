"""Advises which test to cite for each kind of claim. A test that could not be carried out is never recommended."""

from analysis.stats.comparison import Comparison
from analysis.stats.friedman import MIN_DATASETS
from analysis.studies.design import is_resampled
from analysis.wording.numbers import join_with_and

NO_TEST = "No test in this report supports such a claim"


def what_to_cite(comparisons: list[Comparison]) -> list[tuple[str, str]]:
    """Return each claim that a reader might want to make, with advice on which test supports it."""
    compared = comparisons[0].study.compare
    claims = [(f"One {compared} is better on new patients or images like these", _advise_on_new_images(comparisons))]
    if comparisons[0].has_repeats:
        claims.append((f"One {compared} is better on the images in this study", _advise_on_study_images(comparisons)))
    if any(comparison.estimates.low.notna().any() for comparison in comparisons):
        claims.append(
            (
                "A method reaches a certain score",
                "Cite its score with the patient-level interval, and the numbers of images and patients. If you picked "
                "the method because it came first here, say so: the best of several scores tends to be a little lucky.",
            )
        )
    if any(each.has_test for comparison in comparisons for each in comparison.conclusions):
        claims.append(
            (
                f"One {compared} is practically equivalent to another",
                "State a margin, which is the largest difference that is too small to matter, and make this claim only "
                'if the whole confidence interval under "Results" lies within it. A large p-value is not evidence '
                "of equivalence.",
            )
        )
    if any(comparison.friedman is not None for comparison in comparisons):
        other_datasets = "Cite Friedman's test with Nemenyi's critical difference (Demšar 2006)."
    else:
        other_datasets = (
            f"{NO_TEST}. Friedman's test needs {MIN_DATASETS} or more datasets with results for every {compared}."
        )
    return [*claims, (f"One {compared} is better on other datasets", other_datasets)]


def _advise_on_new_images(comparisons: list[Comparison]) -> str:
    results, conclusions = comparisons[0].study, [each for c in comparisons for each in c.conclusions]
    if not (tested := [each for each in conclusions if each.has_test]):
        obstacles = (obstacle for each in conclusions for obstacle in each.pairs.obstacle)
        return f"{NO_TEST}, because {next(obstacles, comparisons[0].why_no_paired_test or 'results are missing')}."
    if leak := results.any_leak():
        return f'{NO_TEST}, because {leak}. The tests under "Results" hold only for images with that overlap.'
    opening = (
        "Make this claim only if the validation images were not used to choose anything, not even the epoch. In that "
        "case, cite"
        if results.scored_on_validation
        else "Cite"
    )
    if any(each.from_patients for each in tested):
        advice = f'{opening} the patient-level test under "Results", with Holm\'s adjustment.'
        if any(is_resampled(each.design) for each in tested):
            advice += (
                " Say that its allowance for the training sample was calibrated by simulation. If a published test is "
                "required, also give the corrected paired t-test (Nadeau and Bengio 2003), which is shown beside it."
            )
        return advice
    if results.repeats_are_seeds:
        return (
            f"{NO_TEST}, because all repeats use the same split and differ only in their random seed. The paired "
            "t-test shows whether, on these images, a difference is larger than the seed alone would cause. For a "
            "claim about new patients, give each image's prediction to `ordsweep report --per-image`."
        )
    return (
        f'{opening} the test under "Results". It is the corrected paired t-test (Nadeau and Bengio 2003) with '
        "Holm's adjustment, and with a variance that is increased by a factor calibrated by simulation. It takes the "
        f"share of images held out in each split to be {results.test_share:g}. For a more powerful test, give each "
        "image's prediction to `ordsweep report --per-image`."
    )


def _advise_on_study_images(comparisons: list[Comparison]) -> str:
    by_tukey = [c for c in comparisons if c.assumptions.looks_normal and c.tukey.pairs.p.notna().any()]
    not_normal = [c.study.short_title(c.metric) for c in comparisons if not c.assumptions.looks_normal]
    by_permutation = [
        c.study.short_title(c.metric) for c in comparisons if not c.assumptions.looks_normal and c.permutation
    ]
    sentences = []
    if by_tukey:
        metrics = join_with_and([comparison.study.short_title(comparison.metric) for comparison in by_tukey])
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
