import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from analysis.errors import InputError
from analysis.tables.read import TableFile

TABLE = pd.DataFrame({"id": ["007", "7", "zoë", "=a"] * 10, "p": [0.25, 1e-9, np.nan, 1] * 10, "note": "x"})
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Lower the size of a block, so that a small file has many."""
    if request.param == "large":
        monkeypatch.setattr("analysis.tables.formats.BLOCK_ROWS", 7)
        monkeypatch.setattr("analysis.tables.formats.BLOCK_BYTES", 128)


def read(content):
    Path("t").write_bytes(content.encode() if isinstance(content, str) else content)
    return TableFile(Path("t"), ["id"], may_be_huge=True).read_compactly(["id"], ["p"])


def workbook():
    TABLE.replace("=a", "'=a").to_excel(content := io.BytesIO(), startrow=2)
    return content.getvalue()


SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "decimal commas": TABLE.to_csv(sep=";", decimal=",", na_rep="NA", lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16": TABLE.to_csv(sep="\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "title": "Predictions\n\n" + CLEAN,
    "blank rows": CLEAN.replace("x\n7", "x\n\n,,\n7") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": TABLE[["p", "id"]].to_csv(index=False, quoting=1).replace(",", ", "),
    "marked text": CLEAN.replace("=a", "'=a"),
    "joined files": "".join([HEADER, *LINES[:20], HEADER, *LINES[20:]]),
    "short row": CLEAN.removesuffix(",x\n"),
    "cell of two lines": CLEAN.removesuffix("x\n") + '"x\ny"\n',
    "old line endings": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": TABLE.astype({"id": "category"}).to_parquet(),
    "xlsx": workbook(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(size, saved):
    table = read(SAVED[saved])
    assert table.id.tolist() == TABLE.id.tolist()
    np.testing.assert_array_equal(table.p, TABLE.p)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n" + CLEAN + "\na,half,x\n", "row 44: 'p' is 'half', not a plain number"),
        (CLEAN + "a,0,5,x\n", "row 42 has 4 values under 3 headings"),
        (CLEAN + 'a,1,"\nb,1,x\nc,1,"\n', "row 42 has a quotation mark that swallows"),
        (CLEAN + "NOTE,,ID\n", "rows 42 and 1 are two different headers"),
        (CLEAN + "Total,,\n", "row 42 .* summary"),
        (CLEAN.replace("id,", "name,"), "unknown column 'id'"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (TABLE.to_parquet()[:-20], "not a readable Parquet file"),
        (TABLE[:0].to_parquet(), "no rows"),
        (TABLE.assign(p=[[0.5, 0.5]] * 40).to_parquet(), "not a list"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_broken_table_is_refused(size, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("size", ["large"], indirect=True)
def test_only_what_is_read_in_blocks_may_pass_the_limit_of_what_is_held_whole(size, monkeypatch):
    monkeypatch.setattr("analysis.tables.formats.MAX_BYTES", 200)
    for saved in ("clean", "decimal commas", "title", "blank rows", "joined files", "short row", "gzip", "parquet"):
        assert len(read(SAVED[saved])) == 40
    for saved in ("utf-16", "xlsx"):
        with pytest.raises(InputError, match="limit"):
            read(SAVED[saved])


@pytest.mark.parametrize("size", ["large"], indirect=True)
@pytest.mark.parametrize(
    ("limit", "saved"),
    [
        ("MAX_COMPACT_ROWS", "clean"),
        ("MAX_COMPACT_ROWS", "parquet"),
        ("MAX_COMPACT_NUMBERS", "parquet"),
        ("MAX_COMPACT_BYTES", "gzip"),
    ],
)
def test_a_table_past_a_limit_is_refused(size, monkeypatch, limit, saved):
    monkeypatch.setattr(f"analysis.tables.read.{limit}", 39)
    with pytest.raises(InputError, match="limit"):
        read(SAVED[saved])
