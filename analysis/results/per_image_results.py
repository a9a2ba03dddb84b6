"""Build a report's `Results` from answers for single images, such as those in a table or of one exported model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from analysis.patients.design import is_resampled, read_design
from analysis.patients.samples import keys_of
from analysis.patients.scored_parts import TEST_PART, ScoredPart
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import FACTORS, Results
from analysis.scoring.decisions import RULES
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import DEFAULT_METRICS, METRICS, Graded, parse_cut_metric, scores_at_each_cut


def per_image_results(
    name: str, parts: Sequence[ScoredPart], classes: dict[str, list[str]], options: ReportOptions, notes: list[str]
) -> Results:
    """Score each run. The tables of runs, such as the ANOVA, cover each dataset's test part, or else its first part."""
    (compare,) = match_names([options.compare or "method"], FACTORS, "factor")
    main_part = {part.dataset: part.part for part in reversed(parts)}
    main_part |= {part.dataset: TEST_PART for part in parts if part.part == TEST_PART}
    rows: list[dict[str, object]] = []
    details, methods_with_probabilities, can_be_read_anew = {}, set(), True
    common_rules = [name for name, rule in RULES.items() if not rule.is_fitted]  # those that give every prediction
    test_parts: dict[str, dict[int | str, np.ndarray]] = {dataset: {} for dataset in main_part}
    for part in (part for part in parts if part.part == main_part[part.dataset]):
        graded = (images := part.load()).graded
        details[len(rows)] = RunDetails.of(graded, {})
        design = {column: getattr(part, column) for column in (*FACTORS, "split")}
        rows.append(
            design | {"collapsed": graded.has_collapsed} | graded.scores() | scores_at_each_cut(graded.confusion)
        )
        if graded.has_probabilities:
            methods_with_probabilities.add(part.method)
            common_rules = [rule for rule in common_rules if _follows(graded, rule)]
        else:
            can_be_read_anew = False
        if part.split not in test_parts[part.dataset]:
            test_parts[part.dataset][part.split] = np.sort(keys_of(images.ids))
    table = pd.DataFrame(rows)
    defaults = [name for name in DEFAULT_METRICS if methods_with_probabilities or not METRICS[name].needs_probabilities]
    known = [*METRICS, *filter(parse_cut_metric, table)]
    metrics = options.choose_metrics(defaults, known)
    without_probabilities = [method for method in table.method.unique() if method not in methods_with_probabilities]
    test_share = options.test_share or _largest_test_share([list(splits.values()) for splits in test_parts.values()])
    return Results(
        name=name,
        runs=table,
        compare=compare,
        factors=[factor for factor in FACTORS if factor != compare],
        split="split",
        metrics=metrics,
        lower_is_better={name for name, metric in METRICS.items() if metric.lower_is_better},
        margins=options.margins(table, metrics, [m for m in metrics if m not in METRICS or METRICS[m].on_unit_scale]),
        dataset_column="dataset",
        ss_type=options.ss_type,
        test_share=test_share,
        repeats_are_seeds=test_share is None and any(len(splits) > 1 for splits in test_parts.values()),
        notes=notes,
        scored_parts=list(parts),
        classes=classes,
        targets=options.targets,
        attributes=options.attributes,
        details=details,
        mixes_rules=can_be_read_anew and not common_rules and table.method.nunique() > 1,
        scored_on_validation=set(main_part.values()) == {"validation"},
        not_applicable={
            metric: without_probabilities
            for metric in metrics
            if without_probabilities and metric in METRICS and METRICS[metric].needs_probabilities
        },
    )


def _follows(graded: Graded, rule: str) -> bool:
    """Return whether a rule gives these predictions. Rounding makes probabilities tie, and any of those is the mode."""
    if rule == "mode":
        chosen = np.take_along_axis(graded.probabilities, graded.predicted[:, None], axis=1)
        return bool((chosen >= graded.probabilities).all())
    return bool((RULES[rule].decide(graded.outputs) == graded.predicted).all())


def _largest_test_share(datasets: list[list[np.ndarray]]) -> float | None:
    """Return the share of a dataset's images that one split tests, or None if every dataset has one fixed test set.

    Images that no split tests are not known, and the largest share of any dataset is used. Both make the share too
    large if anything, which makes the corrected t-test more cautious.
    """
    shares = [
        float(np.mean(list(map(len, splits))) / len(np.unique(np.concatenate(splits))))
        for splits in datasets
        if is_resampled(read_design(splits))
    ]
    return max(shares, default=None)
