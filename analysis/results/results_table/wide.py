"""Convert a table whose scores stand side by side, with a column for each method or for each split."""

import re
from dataclasses import replace
from pathlib import Path

from analysis.errors import InputError, abbreviate_list, raise_if_problems
from analysis.results.levels import DATASET_COLUMNS, SPLIT_COLUMNS
from analysis.results.options import ReportOptions
from analysis.results.results_table.layout import RunsTable
from analysis.results.results_table.metric_names import is_named_like_score
from analysis.tabular.cells import is_blank, normalize_name, parse_number
from analysis.tabular.spreadsheet import Table, read_any_table, read_bytes

UNNAMED_METRIC = "score"
# Papers mark the best or the significant results with such signs.
MARKS = " *\N{DAGGER}\N{DOUBLE DAGGER}"
MEAN_AND_SPREAD = re.compile(r"(.+?)\s*(\(\s*(±|\+/?-)?\s*[\d.,]+\s*%?\s*\)|(±|\+/?-)\s*[\d.,]+\s*%?)")
SUMMARY_WORDS = r"grand|totals?|sum|mean|median|average|avg|overall|rank(ing)?s?|wins?|ties?|loss(es)?|best|std|sd"
SUMMARY = re.compile(rf"({SUMMARY_WORDS})( ({SUMMARY_WORDS}|accuracy|acc|score|error|all))*|w t l")


def read_wide(path: Path, options: ReportOptions) -> RunsTable:
    """Read a table with a column for each method, and a row for each dataset or split."""
    table = read_any_table(read_bytes(path), path.name, options.sheet)
    runs = stack_scores(table, options.compare or "method", choose_metric_name(path.stem, options), options)
    return replace(runs, options=replace(options, metrics=runs.table.header[-1:]))


def choose_metric_name(file_name: str, options: ReportOptions) -> str:
    """Name the one metric of a table whose headings do not, after --metrics or else after the file."""
    if options.metrics and len(options.metrics) > 1:
        raise InputError("this layout holds only one metric. Give --metrics one name, which the report will call it.")
    if options.metrics:
        return options.metrics[0]
    return file_name if is_named_like_score(file_name) else UNNAMED_METRIC


def stack_scores(table: Table, across: str, metric: str, options: ReportOptions) -> RunsTable:
    """Give each score a row of its own. The new column `across` holds its heading, and the last column its value."""
    labels = _label_columns(table, across, options)
    others = [i for i, name in enumerate(table.header) if i not in labels and name and not name.startswith("Unnamed")]
    scored = [position for position in others if not _is_summary(table.header[position])]
    if not scored:
        raise InputError(f"{table.name} has no columns of scores. Its columns are: {abbreviate_list(table.header)}.")
    summaries = [f"the column {table.header[position]!r}" for position in others if position not in scored]
    rows, numbers, problems, has_spreads = [], [], [], False
    for number, row in zip(table.row_numbers, table.rows, strict=True):
        if names := [row[position] for position in labels if _is_summary(row[position])]:
            summaries.append(f"row {number} ({names[0]!r})")
            continue
        for position in scored:
            spread = MEAN_AND_SPREAD.fullmatch(cell := row[position].strip(MARKS))
            has_spreads |= bool(spread)
            rows.append([*(row[i] for i in labels), table.header[position], spread[1].strip(MARKS) if spread else cell])
            numbers.append(number)
    # Per cent signs are dropped only if every score has one, since 0.8 and 80% must not become 0.8 and 80.
    if all(row[-1].endswith("%") for row in rows if not is_blank(row[-1])):
        rows = [[*row[:-1], row[-1].removesuffix("%").strip()] for row in rows]
    stacked = replace(table, header=[*labels.values(), across, metric], rows=rows, row_numbers=numbers)
    for number, (*_, heading, cell) in zip(numbers, rows, strict=True):
        if stacked.number(cell) is None and not is_blank(cell):
            problems.append(f"row {number}: {heading!r} is {cell!r}, not a score such as 0.81, 81.2(0.4) or 81.2 ± 0.4")
    raise_if_problems(problems, table.name, "If a column names the rows, give it with --dataset, --split or --factors.")

    notes = [f"Each row of the table is read as one {' and '.join(labels.values())}, and each column as one {across}."]
    if has_spreads:
        notes.append("Only the mean in each cell is used. Its spread does not say how the runs were paired.")
    if summaries:
        notes.append(f"These sum up the table, and are left out: {abbreviate_list(summaries)}.")
    return RunsTable(stacked, options, notes)


def _label_columns(table: Table, across: str, options: ReportOptions) -> dict[int, str]:
    """Return the positions of the columns that say what a row is about, with their names."""
    asked = [*filter(None, [options.dataset, *(options.split or "").split(",")]), *(options.factors or [])]
    usual = [*DATASET_COLUMNS, "architecture", *([] if across == "split" else SPLIT_COLUMNS)]
    known = set(map(normalize_name, asked + usual))
    labels = {position: name for position, name in enumerate(table.header) if normalize_name(name) in known}
    first = next(position for position in range(len(table.header)) if any(row[position] for row in table.rows))
    if labels:
        return labels
    cells = [row[first] for row in table.rows if not _is_summary(row[first])]
    numbers = [parse_number(re.split(r"[(±%]", cell)[0]) for cell in cells]
    if table.header[first] and any(number is not None and not number.is_integer() for number in numbers):
        raise InputError(
            f"{table.name}: its first column holds scores, so nothing says what each row is. Add a column named "
            "dataset, or one named split."
        )
    are_splits = across != "split" and (options.test_share or options.repeats or all(map(names_a_split, cells)))
    return {first: "split" if are_splits else "dataset"}


def names_a_split(text: str) -> bool:
    return bool(re.fullmatch(r"(split|fold|partition|resample|repeat|rep|seed|run)? ?\d+(\.0)?", normalize_name(text)))


def _is_summary(text: str) -> bool:
    return bool(SUMMARY.fullmatch(re.sub(r"[\W_]+", " ", text.casefold()).strip()))
