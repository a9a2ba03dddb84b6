"""Tell from a column's name whether it holds a score, a setting or bookkeeping, and which way a score improves."""

import re

from analysis.scoring.metrics import METRICS
from analysis.tables.cells import normalize_name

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


def without_prefix(name: str) -> str:
    return next((name[len(prefix) :] for prefix in PREFIXES if name.lower().startswith(prefix)), name)


def _words(name: str) -> str:
    """Return a name as words with spaces between them. Trackers also divide names by slashes, as in val/loss."""
    return normalize_name(re.sub(r"/|(?<=[a-z]{3})(?=[A-Z])", "_", without_prefix(name)))


def is_bookkeeping(name: str) -> bool:
    is_duration = DURATION.fullmatch(_words(name)) and not is_named_like_score(name)
    return bool(is_duration or BOOKKEEPING.fullmatch(_words(name)))


def is_named_like_setting(name: str) -> bool:
    words = _words(name)
    return bool(SETTING_OF_SCORE.fullmatch(words) or (SETTING.fullmatch(words) and not is_named_like_score(name)))


def is_a_symbol(name: str) -> bool:
    return bool(SYMBOL.fullmatch(_words(name)))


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
    if known := METRICS.get(words.removeprefix("test ").replace(" ", "_")):
        return -1 if known.lower_is_better else 1
    core = " ".join(QUALIFIERS.sub(" ", words).split())
    if re.fullmatch(rf"acc|accuracy|{LONG_SCORES}|{SHORT_SCORES}|neg(ative)? ({ERRORS})", core):
        return 1
    return -1 if re.fullmatch(rf"{ERRORS}|(fit|run|inference)? ?time|duration|seconds|latency", core) else None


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
    if "test" in words.split():
        return 2
    return int(is_named_like_score(metric) and words != "loss")  # A bare loss is usually that of training.
