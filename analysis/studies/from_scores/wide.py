"""Convert a table whose scores stand side by side, with a column for each method or for each split."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

from analysis.errors import InputError, abbreviate_list, problem_of, raise_if_problems
from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.from_scores.metric_names import names_a_metric
from analysis.studies.levels import DATASET_COLUMNS, SPLIT_COLUMNS
from analysis.studies.options import ReportOptions
from analysis.tables.cells import is_blank, normalize_name, parse_number
from analysis.tables.spreadsheet import Table, read_any_table, read_bytes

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


def read_wide(path: Path, options: ReportOptions) -> RunsTable:
    """Read a table with a column for each method, or else a row for each method and a column for each dataset."""
    table, compare = read_any_table(read_bytes(path), path.name, options.sheet), options.compare or "method"
    first_heading = next(filter(None, table.header))
    if normalize_name(first_heading) in (normalize_name(compare), "model", "algorithm"):
        table = replace(table, header=[compare if name == first_heading else name for name in table.header])
        across = "split" if sum(map(names_a_split, table.header)) > 1 else "dataset"
    else:
        across = compare
    runs = stack_scores(table, across, choose_metric_name(path.stem, options), options)
    return replace(runs, options=replace(options, metrics=runs.table.header[-1:]))


def choose_metric_name(file_name: str, options: ReportOptions) -> str:
    """Name the one metric of a table whose headings do not, after --metrics or else after the file."""
    if options.metrics and len(options.metrics) > 1:
        raise InputError("this layout holds only one metric. Give --metrics one name, which the report will call it.")
    if options.metrics:
        return options.metrics[0]
    return file_name if names_a_metric(file_name) else UNNAMED_METRIC


def stack_scores(table: Table, across: str, metric: str, options: ReportOptions) -> RunsTable:
    """Give each score a row of its own. The new column `across` holds its heading, and the last column its value."""
    labels = _label_columns(table, across, options)
    scored, summaries = _score_columns(table, labels)
    body = [
        (n, row)
        for n, row in zip(table.row_numbers, table.rows, strict=True)
        if not any(map(MARKDOWN_RULE.fullmatch, row))
    ]
    while body and (names := [body[-1][1][i] for i in labels if SUMMARY_WORD.search(body[-1][1][i])]):
        summaries.append(f"row {body.pop()[0]} ({names[0]!r})")
    if not body:
        raise InputError(f"{table.name} has only rows that sum up others")
    rows, numbers, problems, has_spreads = [], [], [], False
    for number, row in body:
        problems += [
            problem_of(
                "summary",
                f"row {number} ({row[position]!r}) looks like a summary among the other rows. Delete or rename it.",
            )
            for position in labels
            if SUMMARY_HEADING.fullmatch(row[position])
        ]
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
            problems.append(
                problem_of(
                    "not a score",
                    f"row {number}: {heading!r} is {cell!r}, not a score such as 0.81, 81.2(0.4) or 81.2 ± 0.4",
                )
            )
    raise_if_problems(problems, table.name, "If a column names the rows, give it with --dataset, --split or --factors.")
    _refuse_counts(stacked)

    notes = [f"Each row of the table is read as one {' and '.join(labels.values())}, and each column as one {across}."]
    if has_spreads:
        notes.append("Only the mean in each cell is used. Its spread does not say how the runs were paired.")
    if summaries:
        notes.append(f"These sum up the table, and are left out: {abbreviate_list(summaries)}.")
    return RunsTable(stacked, options, notes)


def _score_columns(table: Table, labels: dict[int, str]) -> tuple[list[int], list[str]]:
    """Return the positions of the columns of scores, and a description of each column that only sums them up."""
    others = [i for i, name in enumerate(table.header) if i not in labels and name and not name.startswith("Unnamed")]
    scored = [position for position in others if not SPREAD_HEADING.fullmatch(table.header[position])]
    while scored and SUMMARY_HEADING.fullmatch(table.header[scored[-1]]):  # Further left, "Mean" may be a method.
        scored.pop()
    if not (headings := [table.header[position] for position in scored]):
        raise InputError(f"{table.name} has no columns of scores. Its columns are: {abbreviate_list(table.header)}.")
    if len(set(map(str.casefold, headings))) < len(headings):
        raise InputError(
            f"{table.name} has two columns of the same name among {abbreviate_list(headings)}. Rename one."
        )
    return scored, [f"the column {table.header[position]!r}" for position in others if position not in scored]


def _refuse_counts(stacked: Table) -> None:
    """Raise an InputError for a column such as the datasets' sizes: whole numbers that lie beyond all the scores."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for *_, heading, cell in stacked.rows:
        values[heading] += [number for number in [stacked.number(cell)] if number is not None]
    whole = {heading: numbers for heading, numbers in values.items() if all(each.is_integer() for each in numbers)}
    if scores := [each for heading, numbers in values.items() if heading not in whole for each in numbers]:
        spread = max(scores) - min(scores)
        low, high = min(scores) - spread, max(scores) + spread
        if counts := [
            name for name, numbers in whole.items() if len(set(numbers)) > 1 and not low <= median(numbers) <= high
        ]:
            raise InputError(
                f"{stacked.name}: {abbreviate_list(counts)} seems to hold counts and not scores. Delete that column."
            )


def _label_columns(table: Table, across: str, options: ReportOptions) -> dict[int, str]:
    """Return the positions of the columns that say what a row is about, with their names."""
    asked = [*filter(None, [options.dataset, *(options.split or "").split(",")]), *(options.factors or [])]
    usual = [
        *DATASET_COLUMNS,
        "architecture",
        options.compare or "method",
        *([] if across == "split" else SPLIT_COLUMNS),
    ]
    known = set(map(normalize_name, asked + usual))
    labels = {position: name for position, name in enumerate(table.header) if normalize_name(name) in known}
    first = next(position for position in range(len(table.header)) if any(row[position] for row in table.rows))
    if labels:
        return labels
    cells = [
        row[first] for row in table.rows if not (SUMMARY_WORD.search(row[first]) or MARKDOWN_RULE.fullmatch(row[first]))
    ]
    numbers = [parse_number(re.split(r"[(±%]", cell)[0]) for cell in cells]
    count_the_rows = numbers in (list(range(len(cells))), list(range(1, len(cells) + 1)))
    if (
        re.fullmatch(r"-?\d*[.,]\d+.*", table.header[-1])
        and table.header[first]
        and not table.header[first].endswith(":")
    ):
        raise InputError(f"{table.name}: its first row holds scores. Add a header, which starts with dataset or split.")
    if table.header[first] and numbers and None not in numbers and not count_the_rows:
        raise InputError(
            f"{table.name}: its first column holds scores, so nothing says what each row is. Add a column named "
            "dataset, or one named split."
        )
    are_splits = across != "split" and (options.test_share or options.repeats or all(map(names_a_split, cells)))
    return {first: "split" if are_splits else "dataset"}


def names_a_split(text: str) -> bool:
    return bool(re.fullmatch(r"(split|fold|partition|resample|repeat|rep|seed|run)? ?\d+(\.0)?", normalize_name(text)))
