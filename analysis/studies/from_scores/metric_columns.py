"""Decide which columns of a results file are metrics, and whether higher or lower values are better for each.

Their names say most of it. The report's notes say which columns were left out. A direction is never guessed.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.scoring.metrics import METRICS
from analysis.studies.options import ReportOptions, match_names
from analysis.tables.cells import is_blank, normalize_name, parse_number
from analysis.tables.columns import cells_of, has_column
from analysis.wording.findings import Finding

# Experiment trackers start their columns' names with these.
SETTING_PREFIXES = ("params.", "tags.", "config.", "config/")
PREFIXES = (*SETTING_PREFIXES, "metrics.", "summary.", "summary/")
PART_WORDS = r"(train|training|val|valid|validation)"
DURATION = re.compile(r"(.* )?(\w*time|seconds|secs?|minutes|hours|duration|elapsed)( \(?(m?s|min|h)\)?)?")
# Columns with these names hold numbers that describe a run but do not score it.
BOOKKEEPING = re.compile(
    r"|unnamed.*|index|rownames|row|_.*|(.* )?(id|seed|epochs?|time|seconds|timestamp)|run|trial|rule|"
    r"(global )?steps?|created|date|(n|num) test.*|test (size|samples|share)|"
    r"(sensitivity|specificity) from \d+|(std|rank test) .*|.* (std|sd|stdev|stderr)|"
    rf"(.* )?{PART_WORDS}( .*)?"
)
SETTING = re.compile(
    r"(.* )?(lr|learning rate|batch size|depth|momentum|weight decay|dropout|patience|layers|estimators|neighbou?rs|"
    r"hidden (size|units|dim)|(image|img|input) size|iters?|iterations|workers|smoothing)|param .*"
)
# These are settings even if they mention a score, as loss_weight does.
SETTING_OF_SCORE = re.compile(r".* (weight|steps|coef|lambda|scale)|mixed precision")
# These are also the names of some scores, so their values have to decide.
SYMBOL = re.compile(r"alpha|beta|gamma|lambda|tau|c|k|temperature")
ERRORS = r"r?ms[el]e?|[am]?mae|mape|mze|loss|logloss|errors?|err|rps|ece|brier|nll"
SHORT_SCORES = r"auroc|auprc|dice|m?iou|jaccard|mcc|r2|m?ap|psnr|ssim|bleu|pearson|kendall"
LONG_SCORES = r"kappa|qwk|auc|f1|precision|recall|sensitivity|specificity|correlation|spearman"
ERROR_WORDS = re.compile(rf"(?<![a-z])({ERRORS})(?![a-z])")
SCORE_WORDS = re.compile(rf"acc(?!um|el)|{LONG_SCORES}|(?<![a-z])({SHORT_SCORES})(?![a-z])")
# These words say how or where a metric was measured, and cannot turn its direction round.
QUALIFIERS = re.compile(
    rf"\(?%\)?|\b(test|{PART_WORDS}|eval|final|best|mean|avg|average|overall|macro|micro|weighted|balanced|quadratic|"
    r"linear|cohen'?s?|top ?\d+|roc|ovr|ovo|root|squared|absolute|log|rate|scores?|results?|percent)\b"
)
STARTS_LIKE_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,e+\s-]*($|[%±(])", re.IGNORECASE)


@dataclass
class Assumptions:
    """What is known about a results file beside its cells. It grows as the file's layout is recognised."""

    options: ReportOptions  # the user's options, with whatever the layout implies filled in
    notes: list[Finding] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # columns that are known not to be metrics

    @property
    def compare(self) -> str:
        return self.options.compare or "method"

    @property
    def named_metrics(self) -> list[str]:
        """Return the metrics about which some option says something."""
        options = self.options
        return [*options.lower_is_better, *options.higher_is_better, *options.margin, *options.settle]

    def imply(self, **options: Any) -> None:
        self.options = self.options.with_changes(**options)


def find_metric_columns(
    table: pd.DataFrame, unused: list[str], design: pd.DataFrame, assumed: Assumptions
) -> list[str]:
    """Return the unused columns that seem to score a run, the main one first. `design` has each run's factors."""
    cell_of = design.groupby(list(design)).ngroup()
    numeric, unreadable = {}, []
    for column in unused:
        filled = [value for value in cells_of(table, column) if not is_blank(value)]
        n_numeric = sum(bool(STARTS_LIKE_NUMBER.match(value)) for value in filled)
        if n_numeric > len(filled) / 2 or (column in METRICS and filled):
            numeric[column] = cells_of(table, column)
        elif n_numeric and is_named_like_score(column):
            unreadable.append(column)
    metrics = [name for name in numeric if not (name in assumed.settings or _is_no_score(name, numeric[name], cell_of))]
    if any(map(is_named_like_score, metrics)):
        metrics = [name for name in metrics if is_named_like_score(name) or not _is_grid(numeric[name])]
    if not metrics:
        others = f"{abbreviate_list(numeric)} look like settings, bookkeeping or validation scores. " if numeric else ""
        raise InputError(
            f"no column looks like a metric. {others}Name the metric columns with --metrics. "
            f"The file's columns are: {abbreviate_list(table.columns)}."
        )
    lead = max(metrics, key=lambda name: (name in METRICS or not _is_grid(numeric[name]), _claim_to_lead(name)))
    # A column of unknown direction stays only if it leads or an option names it. So does auc_codes beside auc.
    named = [assumed.options.metric or lead, *assumed.named_metrics]
    repeats_auc = "auc_codes" if "auc" in metrics else None
    metrics = [
        name
        for name in metrics
        if has_column(named, name) or (name != repeats_auc and _has_direction(name, numeric[name]))
    ] or metrics
    if skipped := [name for name in numeric if name not in metrics]:
        assumed.notes.append(Finding("columns_not_metrics", columns=skipped))
    if unreadable:
        assumed.notes.append(Finding("columns_not_numbers", columns=unreadable))
    return sorted(metrics, key=lambda name: name != lead)


def find_lower_is_better(runs: pd.DataFrame, metrics: list[str], options: ReportOptions) -> set[str]:
    """Return the metrics for which lower values are better. The user's options decide first, and then the names."""
    lower, higher = (
        set(match_names(names, metrics, "metric")) for names in (options.lower_is_better, options.higher_is_better)
    )
    if both := lower & higher:
        raise InputError(f"{abbreviate_list(both)} cannot be both --lower-is-better and --higher-is-better")
    directions = {metric: known_direction(metric) for metric in metrics if metric not in lower | higher}
    if negative := [metric for metric, sign in directions.items() if sign == -1 and runs[metric].min() < 0]:
        raise InputError(
            f"{abbreviate_list(negative)} is named like an error but has negative values, so it may have been negated. "
            "Say which way is better, with --lower-is-better or --higher-is-better."
        )
    if unknown := [metric for metric, sign in directions.items() if sign is None]:
        raise InputError(
            f"it is not known which way is better for {abbreviate_list(unknown, 30)}. Say so with --higher-is-better "
            "or --lower-is-better, or report on other columns with --metrics."
        )
    return lower | {metric for metric, sign in directions.items() if sign == -1}


def _has_direction(name: str, values: list[str]) -> bool:
    """Return whether a name says which way is better. An error with negative values may have been negated."""
    sign = known_direction(name)
    return sign == 1 or (sign == -1 and all((parse_number(value) or 0) >= 0 for value in values))


def _is_no_score(name: str, values: list[str], cells: pd.Series) -> bool:
    """Return whether a column is bookkeeping or a setting. `cells` numbers each run's combination of the factors."""
    words = _words(name)
    is_setting = SETTING_OF_SCORE.fullmatch(words) or (SETTING.fullmatch(words) and not is_named_like_score(name))
    if is_bookkeeping(name) or is_setting or (SYMBOL.fullmatch(words) and _is_grid(values)):
        return True
    # A number that is the same in all the runs of each cell is a setting, unless it is named like a metric.
    is_constant = cells.duplicated().any() and pd.Series(values).groupby(cells).nunique().max() == 1
    return bool(is_constant) and likely_direction(name) is None


def _is_grid(values: list[str]) -> bool:
    """Return whether a column has only a few round values, which recur as those of a searched setting do."""
    distinct = {parse_number(value) for value in values} - {None}
    are_round = all(value is not None and (value.is_integer() or float(f"{value:.1g}") == value) for value in distinct)
    return are_round and len(distinct) <= min(len(values) / 3, 5)


def without_prefix(name: str) -> str:
    return next((name[len(prefix) :] for prefix in PREFIXES if name.lower().startswith(prefix)), name)


def _words(name: str) -> str:
    """Return a name as words with spaces between them. Trackers also divide names by slashes, as in val/loss."""
    return normalize_name(re.sub(r"/|(?<=[a-z]{3})(?=[A-Z])", "_", without_prefix(name)))


def is_bookkeeping(name: str) -> bool:
    is_duration = DURATION.fullmatch(_words(name)) and not is_named_like_score(name)
    return bool(is_duration or BOOKKEEPING.fullmatch(_words(name)))


def names_a_metric(file_name: str) -> bool:
    """Return whether a file's name says what it measures. The word "loss" is as likely to describe the methods."""
    return likely_direction(re.sub(r"\bloss(es)?\b", "", _words(file_name))) is not None


def is_named_like_score(name: str) -> bool:
    return _direction_of_score(_words(name)) is not None or "score" in _words(name).split()


def likely_direction(metric: str) -> int | None:
    """Return 1 if a word in the name suggests that higher is better, -1 for lower, and None if none suggests either."""
    words = _words(metric)
    return _direction_of_score(words) or (-1 if DURATION.fullmatch(words) or "latency" in words.split() else None)


def known_direction(metric: str) -> int | None:
    """Return the direction only if the whole name is understood. `accuracy_drop` and `1-qwk` merely mention a score."""
    words = _words(metric)
    if direction := _built_in_direction(words):
        return direction
    core = " ".join(QUALIFIERS.sub(" ", words).split())
    if re.fullmatch(rf"acc|accuracy|{LONG_SCORES}|{SHORT_SCORES}|neg(ative)? ({ERRORS})", core):
        return 1
    return -1 if re.fullmatch(rf"{ERRORS}|(fit|run|inference)? ?time|duration|seconds|latency", core) else None


def _built_in_direction(words: str) -> int | None:
    metric = METRICS.get(words.removeprefix("test ").replace(" ", "_"))
    return None if metric is None else -1 if metric.lower_is_better else 1


def _direction_of_score(words: str) -> int | None:
    if direction := _built_in_direction(words):
        return direction
    if re.match(r"(test )?neg(ative)? ", words) and "likelihood" not in words:
        return 1
    return -1 if ERROR_WORDS.search(words) else 1 if SCORE_WORDS.search(words) else None


def _claim_to_lead(metric: str) -> int:
    """Rate how surely a column is the study's main result: kappa, a test score, any other score, or something else."""
    words = _words(metric)
    if words in ("qwk", "test qwk"):
        return 3
    if "test" in words.split():
        return 2
    return int(is_named_like_score(metric) and words != "loss")  # A bare loss is usually that of training.
