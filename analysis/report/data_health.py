"""Checks the images behind the results: that those which were scored are independent of training, and well labelled."""

from collections.abc import Iterator

from analysis.errors import abbreviate_list, pluralize
from analysis.report.check import Finding, warning_or_ok
from analysis.studies.parts import name_test_set
from analysis.studies.study import Study


def check_data(results: Study) -> Iterator[Finding]:
    if results.scored_on_validation:
        yield Finding(
            "Test part",
            "warning",
            "No images were set aside for testing, so these results were measured on validation images. They are too "
            "optimistic if the same images were also used to choose the epoch.",
        )
    if repeats := [
        f"{pluralize(dataset.repeated_splits, 'split')} of {name}"
        for name, dataset in results.datasets.items()
        if dataset.repeated_splits
    ]:
        yield Finding(
            "Repeated splits",
            "warning",
            f"Some splits have the same test images as an earlier split ({abbreviate_list(repeats)}), so there is less "
            "evidence than the number of splits suggests.",
        )
    yield _check_leakage(results)
    yield from _check_copies(results)
    yield from _check_external_sets(results)
    if results.training.plan.cautions if results.training else []:
        yield Finding(
            "Study design",
            "warning",
            " ".join(map(_as_sentence, (results.training.plan.cautions if results.training else []))),
        )


def describe_taken_out(results: Study) -> list[str]:
    """Return a sentence for each reason for which a dataset's images were taken out of training."""
    return [
        f"In {name}, {pluralize(count, 'image')} {'was' if count == 1 else 'were each'} taken out of training and "
        f"validation{'' if results.repeats_are_seeds else ' in at least one split'}, because {reason}."
        for name, dataset in results.datasets.items()
        for reason, count in dataset.taken_out_of_training.items()
    ]


def _as_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def _check_leakage(results: Study) -> Finding:
    check = "Leakage"
    if leaks := [
        f"In {name_test_set(*part)}, {leak}." for part in results.leakable_parts if (leak := results.leak(*part))
    ]:
        copies = [
            f"In {name}, {clause}."
            for name, dataset in results.datasets.items()
            if results.repeats_are_seeds and dataset.duplicate_leak and dataset.copies
            for clause in dataset.copies.across_parts
        ]
        return Finding(check, "warning", " ".join(["The results are likely to be too optimistic.", *leaks, *copies]))
    if not results.datasets:
        text = "The report cannot tell from these results whether the scored images were kept apart from training."
        return Finding(check, "unknown", text)
    if ungrouped := [name for name, dataset in results.datasets.items() if dataset.group_leak is None]:
        status, text = (
            "unknown",
            f"No scored image has an exact copy that was used during training. For {abbreviate_list(ungrouped)}, it is "
            "not known which patient or person each image comes from, so one patient's images may have been used "
            "both during training and for scoring.",
        )
    else:
        status, text = (
            "ok",
            "No scored image has an exact copy that was used during training, or comes from a patient or person whose "
            "other images were.",
        )
    return Finding(check, status, " ".join([text, *describe_taken_out(results)]))


def _check_copies(results: Study) -> Iterator[Finding]:
    if conflicts := [
        f"In {name}, {dataset.copies.describe_grades()}."
        for name, dataset in results.datasets.items()
        if dataset.copies and dataset.copies.with_different_grades
    ]:
        advice = "No method can grade both copies correctly. `duplicates: drop` or `exclude` removes them."
        yield Finding("Identical images", "warning", " ".join([*conflicts, advice]))


def _check_external_sets(results: Study) -> Iterator[Finding]:
    """Check that no external set shares images or patients with the dataset on which the models were trained."""
    sets = [(name, key, each) for name, dataset in results.datasets.items() for key, each in dataset.external.items()]
    overlaps = [
        f"Of the {sum(external.counts):,} images of {key}, {count:,} {overlap} {name}."
        for name, key, external in sets
        for count, overlap in (
            (external.shared_images, "also occur in"),
            (external.shared_groups, "belong to a patient whose name also occurs in"),
        )
        if count
    ]
    if sets:
        problem = f"The results on an external set may be too optimistic. {' '.join(overlaps)}"
        ok_text = "No external set shares an identical image or a patient with its dataset."
        yield warning_or_ok("External sets", problem if overlaps else None, ok_text)
