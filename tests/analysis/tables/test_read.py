import io
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from analysis.errors import InputError
from analysis.tables.cells import parse_number
from analysis.tables.columns import cells_of, number_parser
from analysis.tables.read import read_table
from tests.support import write_workbook

CLEAN = "image id,grade\n007,2\nzoë,0\n"
EXPECTED = (["007", "zoë"], ["2", "0"])


def columns(content, **options):
    table = read_table(
        content.encode() if isinstance(content, str) else content, ["image id", "grade"], name="t", **options
    )
    return cells_of(table, "image id"), cells_of(table, "grade")


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n  \n", ",,,,,,,,,\n", "\n,\n")),
        CLEAN.replace("ë", "e\u0308"),
        CLEAN.replace("image id,grade", " Image_ID ,GRADE\xa0"),
        "Grades, as of 2020\nGrade\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        f"```csv\n{CLEAN}```\n",
        ',grade,note,image id\n0,"2","a, ""b""\nc","007"\n1,0,,zoë',
        "image id,grade\n007,2\nimage id,grade\nzoë,0\n",
        "image id;grade;x\n007;2;1,5\nzoë;0;2,5;a note\n",
        zipped(**{"labels.csv": CLEAN, "__MACOSX/._labels.csv": "x"}),
        pd.DataFrame({"image id": ["007", "zoë"], "grade": [2, 0]}).to_parquet(),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(saved):
    assert columns(saved) == EXPECTED


def test_a_workbook_reads_as_excel_shows_it():
    rows = [["Grades"], [], [None, "Image ID", "Grade"], [None, 7, 2.0], [None, "zoë", "0"], [None, "other eye"]]
    workbook = write_workbook("t.xlsx", notes=[["read me"]], data=rows)
    workbook["data"]["B4"].number_format = "000"
    workbook["data"].merge_cells("C5:C6")
    workbook.save("t.xlsx")
    table = read_table(Path("t.xlsx"), ["image id", "grade"])
    assert (cells_of(table, "image id"), cells_of(table, "grade")) == (["007", "zoë", "other eye"], ["2", "0", "0"])
    assert table.index.tolist() == [4, 5, 6]


def test_a_formula_without_a_value_is_not_a_blank():
    write_workbook("t.xlsx", data=[["image id", "grade"], ["a", "=1+1"]])
    assert "never computed" in columns(Path("t.xlsx").read_bytes())[1][0]


def test_two_sheets_that_fit_need_a_choice():
    write_workbook("t.xlsx", first=[["image id", "grade"], ["a", 1]], second=[["image id", "grade"], ["b", 2]])
    with pytest.raises(InputError, match="sheets first, second"):
        columns(Path("t.xlsx").read_bytes())
    assert columns(Path("t.xlsx").read_bytes(), sheet="Second") == (["b"], ["2"])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "is empty"),
        ("image id,grade\n", "no rows"),
        (CLEAN.replace("grade", "grades"), "unknown column 'grade'. Did you mean 'grades'"),
        ("image id,grade,grade\na,1,2", "2 columns named 'grade'"),
        (CLEAN + "b,2,5\n", "row 4 has 3 values under 2 headings"),
        (CLEAN + '"b,1\nc,2\n', "row 4: a quotation mark"),
        (CLEAN + "image id,grade,note\nc,1,x\n", "rows 1 and 4 are two different headers"),
        (CLEAN + "grade,image id\n1,c\n", "rows 4 and 1 are two different headers"),
        ('image id;grade;note\na;1;"\nb;2;\nc;0;"\n', "row 2 has a quotation mark that swallows"),
        ("image id,grade,,\na,1,5,\n", "row 2 has 4 values under 2 headings"),
        ('image id,grade\n"a"b,1\n', "row 2: a quotation mark"),
        (CLEAN + "Total,2\n", "row 4 .* summary"),
        (b"\xd0\xcf\x11\xe0....", "old .xls"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\x81\x81\x81\x81", "not a text file"),
        (zipped(a=CLEAN, b=CLEAN), "exactly one table"),
        (zipped(a=CLEAN)[:40], "cut short"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(saved, message):
    with pytest.raises(InputError, match=message):
        columns(saved)


@pytest.mark.parametrize(
    ("limit", "saved"), [("read.MAX_ROWS", CLEAN), ("formats.MAX_BYTES", zipped(a=CLEAN + " " * 10**6))]
)
def test_a_table_with_too_many_rows_or_bytes_is_refused(monkeypatch, limit, saved):
    monkeypatch.setattr(f"analysis.tables.{limit}", 1 if "ROWS" in limit else 10**5)
    with pytest.raises(InputError, match="limit"):
        columns(saved)


def test_only_plain_finite_numbers_are_parsed():
    assert [parse_number(text) for text in ("2,0", " 2", "2.0", "\uff12", "2E+00", "\u22122")] == [2, 2, 2, 2, 2, -2]
    assert {parse_number(text) for text in ("1+1", "1_0", "inf", "nan", "1e999", "1,234.5", "")} == {None}


@pytest.mark.parametrize(("other", "number"), [("1.5", None), ('"0,5"', 1.234)])
def test_a_comma_before_three_digits_needs_other_evidence(other, number):
    assert number_parser(read_table(f'x,y\n"1,234",{other}'.encode(), ["x"]))("1,234") == number


@pytest.mark.parametrize(
    ("text", "is_data"),
    [
        ("qwk,monitor,method,mae\n0.4,mae,a,0.6\n0.5,mae,qwk,0.5", True),
        ("patient,method,label\nLee,a.png,1\nSum,b.png,1", True),
        ("patient,method,label\nLee,17,2\nSum,25,1", True),
        ("patient,method,label\nLee,a,2\nKim,b,1\nSum,,3", False),
        ("patient,method,label\nLee,a,2\nKim,b,1\nSum,2 images,3", False),
        ("patient,method,label\nLee,a,2\nKim,b,1\nTotal,all,3", False),
        ("dataset,method,qwk\nd1,a,0.2\nd2,a,0.4\nMean,a,0.3", False),
    ],
)
def test_data_is_told_from_a_second_header_and_from_totals(text, is_data):
    if is_data:
        assert len(read_table(text.encode(), ["method"])) == 2
    else:
        with pytest.raises(InputError, match="looks like a summary"):
            read_table(text.encode(), ["method"])


def test_too_many_rows_are_refused_before_the_rest_is_decoded_but_empty_ones_do_not_count(monkeypatch):
    monkeypatch.setattr("analysis.tables.read.MAX_ROWS", 5)
    monkeypatch.setattr("analysis.tables.formats.BLOCK_BYTES", 100)
    assert columns(CLEAN + ",\r\n" * 500) == EXPECTED
    with pytest.raises(InputError, match="more rows than the limit"):
        columns(CLEAN.encode() + b"a,1\n" * 100 + b"\x81\0not text\n")
