"""Tell from a column's name whether it holds a score, a setting or bookkeeping, and which way a score improves."""

import re

from analysis.scoring.metrics import METRICS
from analysis.tabular.cells import normalize_name

# Experiment trackers start their columns' names with these.
SETTING_PREFIXES = ("params.", "tags.", "config.", "config/")
PREFIXES = (*SETTING_PREFIXES, "metrics.", "summary.", "summary/")
PART_WORDS = r"(train|training|val|valid|validation)"
DURATION = re.compile(
    r"(.* )?(time|seconds|secs?|minutes|hours|duration|runtime|elapsed|walltime)( \(?(m?s|min|h)\)?)?"
)
# Columns with these names hold numbers that describe a run but do not score it.
BOOKKEEPING = re.compile(
    r"|unnamed.*|index|rownames|row|_.*|(.* )?(id|seed|epochs?|time|seconds|timestamp)|run|trial|rule|"
    r"(global )?steps?|created|date|"
    r"(sensitivity|specificity) from \d+|(std|rank test) .*|.* (std|sd|stdev|stderr)|"
    rf"(.* )?{PART_WORDS}( .*)?"
)
SETTING = re.compile(
    r"(.* )?(lr|learning rate|batch size|depth|momentum|weight decay|dropout|patience|layers|estimators|neighbou?rs|"
    r"hidden (size|units|dim)|(image|img|input) size|iters?|iterations|workers|smoothing)|param .*"
)
ERROR_WORDS = re.compile(
    r"(?<![a-z])(r?ms[el]e?|[am]?mae|mape|mze|loss|logloss|errors?|err|rps|ece|brier|nll)(?![a-z])"
)
SCORE_WORDS = re.compile(r"acc|kappa|qwk|auc|f1|precision|recall|sensitivity|specificity|correlation|spearman")


def without_prefix(name: str) -> str:
    return next((name[len(prefix) :] for prefix in PREFIXES if name.lower().startswith(prefix)), name)


def _words(name: str) -> str:
    """Return a name as words with spaces between them. Trackers also divide names by slashes, as in val/loss."""
    return normalize_name(without_prefix(name).replace("/", "_"))


def is_bookkeeping(name: str) -> bool:
    is_duration = DURATION.fullmatch(_words(name)) and not is_named_like_score(name)
    return bool(is_duration or BOOKKEEPING.fullmatch(_words(name)))


def is_named_like_setting(name: str) -> bool:
    return bool(SETTING.fullmatch(_words(name))) and not is_named_like_score(name)


def is_named_like_score(name: str) -> bool:
    return _direction_of_score(_words(name)) is not None or "score" in _words(name).split()


def known_direction(metric: str) -> int | None:
    """Return 1 if the metric's name suggests that higher is better, -1 for lower, and None if it suggests neither."""
    words = _words(metric)
    return _direction_of_score(words) or (-1 if DURATION.fullmatch(words) or "latency" in words.split() else None)


def _direction_of_score(words: str) -> int | None:
    if known := METRICS.get(words.removeprefix("test ").replace(" ", "_")):
        return -1 if known.lower_is_better else 1
    if re.match(r"(test )?neg(ative)? ", words) and "likelihood" not in words:
        return 1
    return -1 if ERROR_WORDS.search(words) else 1 if SCORE_WORDS.search(words) else None


def claim_to_lead(metric: str) -> int:
    """Rate how surely a column is the study's main result: kappa, a test score, any other score, or something else."""
    words = _words(metric)
    if words in ("qwk", "test qwk"):
        return 3
    return 2 if "test" in words.split() and is_named_like_score(metric) else int(is_named_like_score(metric))
