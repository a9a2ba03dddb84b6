"""Convert a table whose scores stand side by side, with a column for each method or for each split."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, quoted
from analysis.studies.from_scores.metric_columns import Assumptions, names_a_metric
from analysis.studies.roles import DATASET_COLUMNS, SPLIT_COLUMNS, stated_columns
from analysis.tables.cells import is_blank, normalize_name, parse_number
from analysis.tables.columns import has_column, number_parser
from analysis.tables.rows import refuse_rows
from analysis.wording.findings import Finding

UNNAMED_METRIC = "score"
# Papers mark the best or the significant results with such signs.
MARKS = " *\N{DAGGER}\N{DOUBLE DAGGER}"
MEAN_AND_SPREAD = re.compile(r"(.+?)\s*(\(\s*(±|\+/?-)?\s*[\d.,]+\s*%?\s*\)|(±|\+/?-)\s*[\d.,]+\s*%?)")
SUMMARY_WORD = re.compile(
    r"(?<![a-z])(totals?|sum|mean|median|average|avg|overall|rank(ing)?s?|wins?|ties?|losses|best|std|sd|p.?values?|"
    r"w.t.l)(?![a-z])",
    re.IGNORECASE,
)
SUMMARY_HEADING = re.compile(rf"({SUMMARY_WORD.pattern}\W*)+", re.IGNORECASE)
SPREAD_HEADING = re.compile(r".+[\W_](std|sd|stdev|se|sem)\W*", re.IGNORECASE)
MARKDOWN_RULE = re.compile(r":?-{3,}:?")
NAME_THE_ROWS = "If a column names the rows, give it with --dataset, --split or --factors."


def from_wide(table: pd.DataFrame, file_name: str, assumed: Assumptions) -> pd.DataFrame:
    """Convert a table with a column for each method, or else a row for each method and a column for each dataset."""
    first_heading = next(filter(None, table.columns))
    if not has_column([assumed.compare, "model", "algorithm"], first_heading):
        return stack_scores(table, assumed.compare, file_name, assumed)
    across = "split" if has_split_columns(table.columns) else "dataset"
    return stack_scores(table.rename(columns={first_heading: assumed.compare}), across, file_name, assumed)


def has_split_columns(headings: Iterable[str]) -> bool:
    return sum(map(_names_a_split, headings)) > 1


def stack_scores(table: pd.DataFrame, across: str, file_name: str, assumed: Assumptions) -> pd.DataFrame:
    """Give each score a row of its own. The new column `across` holds its heading, and the last column its value.

    No heading names the metric, so --metrics does, or else the file's name.
    """
    metric, *more = assumed.options.metrics or [file_name if names_a_metric(file_name) else UNNAMED_METRIC]
    if more:
        raise InputError("this layout holds only one metric. Give --metrics one name, which the report will call it.")
    assumed.imply(metrics=[metric])
    table = table[~table.map(MARKDOWN_RULE.fullmatch).any(axis=1)]
    labels = _label_columns(table, across, assumed)
    scored, summary_columns = _score_columns(table, labels)
    names, summary_rows = _without_summaries(table.iloc[:, list(labels)].set_axis(list(labels.values()), axis=1))

    cells = [cell.strip(MARKS) for cell in table.iloc[: len(names), scored].to_numpy().ravel()]
    means = [match[1].strip(MARKS) if (match := MEAN_AND_SPREAD.fullmatch(cell)) else cell for cell in cells]
    # Per cent signs are dropped only if every score has one, since 0.8 and 80% must not become 0.8 and 80.
    are_percentages = all(mean.endswith("%") or is_blank(mean) for mean in means)
    scores = [mean.removesuffix("%").strip() for mean in means] if are_percentages else means
    runs = names.loc[names.index.repeat(len(scored))]
    for heading, column in ((across, list(table.columns[scored]) * len(names)), (metric, scores)):
        runs.insert(runs.shape[1], heading, column, allow_duplicates=True)
    _require_scores(runs)

    assumed.notes.append(Finding("read_wide", rows=list(labels.values()), columns=across))
    if means != cells:
        assumed.notes.append(Finding("spreads_unused"))
    if summary_columns or summary_rows:
        assumed.notes.append(Finding("summaries_left_out", columns=summary_columns, rows=summary_rows))
    return runs


def _names_a_split(text: str) -> bool:
    return bool(re.fullmatch(r"(split|fold|partition|resample|repeat|rep|seed|run)? ?\d+(\.0)?", normalize_name(text)))


def _label_columns(table: pd.DataFrame, across: str, assumed: Assumptions) -> dict[int, str]:
    """Return the positions of the columns that say what a row is about, with their names."""
    stated, headings = stated_columns(assumed.options, table), list(table.columns)
    known = [*stated["dataset"], *stated["split"], *stated["factors"], *DATASET_COLUMNS, "architecture"]
    known += [assumed.compare, *([] if across == "split" else SPLIT_COLUMNS)]
    if labels := {position: name for position, name in enumerate(headings) if has_column(known, name)}:
        return labels
    first = int((table != "").any().argmax())
    cells = [cell for cell in table.iloc[:, first] if not SUMMARY_WORD.search(cell)]
    numbers = [parse_number(re.split(r"[(±%]", cell)[0]) for cell in cells]
    count_the_rows = numbers in (list(range(len(cells))), list(range(1, len(cells) + 1)))
    if re.fullmatch(r"-?\d*[.,]\d+.*", headings[-1]) and headings[first] and not headings[first].endswith(":"):
        raise InputError("its first row holds scores. Add a header, which starts with dataset or split.")
    if headings[first] and numbers and None not in numbers and not count_the_rows:
        raise InputError(
            "its first column holds scores, so nothing says what each row is. Add a column named dataset, or one "
            "named split."
        )
    are_repeats = assumed.options.test_share or assumed.options.repeats or all(map(_names_a_split, cells))
    return {first: "split" if are_repeats and across != "split" else "dataset"}


def _score_columns(table: pd.DataFrame, labels: dict[int, str]) -> tuple[list[int], list[str]]:
    """Return the positions of the columns of scores, and the headings of those that only sum them up."""
    headings = list(table.columns)
    others = [i for i, name in enumerate(headings) if i not in labels and name and not name.startswith("Unnamed")]
    scored = [position for position in others if not SPREAD_HEADING.fullmatch(headings[position])]
    while scored and SUMMARY_HEADING.fullmatch(headings[scored[-1]]):  # Further left, "Mean" may be a method.
        scored.pop()
    if not (names := [headings[position] for position in scored]):
        raise InputError(f"it has no columns of scores. Its columns are: {abbreviate_list(headings)}.")
    if len(set(map(str.casefold, names))) < len(names):
        raise InputError(f"it has two columns of the same name among {abbreviate_list(names)}. Rename one.")
    return scored, [headings[position] for position in others if position not in scored]


def _without_summaries(names: pd.DataFrame) -> tuple[pd.DataFrame, dict[int, str]]:
    """Take the last rows, such as "Mean rank", from the rows' names. Also return their names by their numbers."""
    summaries = {}
    while len(names) and (name := next(filter(SUMMARY_WORD.search, names.iloc[-1]), None)):
        summaries[int(names.index[-1])], names = name, names.iloc[:-1]
    if names.empty:
        raise InputError("it has only rows that sum up others")
    refuse_rows(
        names,
        names.map(SUMMARY_HEADING.fullmatch).any(axis=1),
        lambda row: (
            f"{quoted(', '.join(names.iloc[row]))} looks like a summary among the other rows. Delete or rename it."
        ),
    )
    return names, summaries


def _require_scores(runs: pd.DataFrame) -> None:
    """Refuse words, and a column such as the datasets' sizes: whole numbers that lie beyond all the scores."""
    headings, cells = runs.iloc[:, -2].tolist(), runs.iloc[:, -1].tolist()
    values = pd.Series(map(number_parser(runs), cells), headings, dtype=float)
    refuse_rows(
        runs,
        values.isna() & ~np.array(list(map(is_blank, cells))),
        lambda row: (
            f"{quoted(headings[row])} is {quoted(cells[row])}, not a score such as 0.81, 81.2(0.4) or 81.2 ± 0.4"
        ),
        NAME_THE_ROWS,
    )
    whole = {name: each for name, each in values.dropna().groupby(level=0, sort=False) if (each % 1 == 0).all()}
    if len(scores := values.drop(list(whole)).dropna()):
        low, high = scores.min() - np.ptp(scores), scores.max() + np.ptp(scores)
        if counts := [name for name, each in whole.items() if each.nunique() > 1 and not low <= each.median() <= high]:
            raise InputError(f"{abbreviate_list(counts)} seems to hold counts and not scores. Delete that column.")
