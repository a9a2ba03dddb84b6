"""Read the layouts of Hugging Face: folders of Parquet shards or of metadata files, and Parquet with images inside.

pyarrow is imported only where it is used, since `make gpu-check` must be able to plan a sweep without it.
"""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, abbreviate_list, problem_of
from analysis.tables.columns import find_column
from trainables.data.files.folders import LocalFolder
from trainables.data.formats.image_files import FoundFiles, fold_case, without_extension
from trainables.data.preprocessing import is_dicom
from trainables.data.source import Dropped, ImageToRead, Row

METADATA_FILE = re.compile(r"(^|/)metadata\.(jsonl|csv|parquet)$")
SHARD = re.compile(r"(?P<start>.*)-(?P<number>\d+)-of-(?P<count>\d+)(-\w+)?\.parquet")
HINT_AT_PART = re.compile(r"train|test|val|dev|h[eo]ld.?out", re.IGNORECASE)
FIRST_ROW = 2  # the number that `read_table` gives to the first row of a Parquet file
IMAGES_AT_ONCE = 16


def table_files(files: list[str]) -> list[str]:
    """Return those of a folder's files that would be its tables."""
    return list(filter(METADATA_FILE.search, files)) or [file for file in files if file.endswith(".parquet")]


def parts_of_tables(files: list[str], part_meant_by: Callable[[str], str | None]) -> dict[str, str | None]:
    """Return a folder's tables, each with the word for its official part. They must make one whole dataset."""
    if not (tables := table_files(files)):
        raise InputError(
            "it is a folder without Parquet files or a metadata.jsonl. Name the table itself in `path`, or use "
            "`format: folder`."
        )
    word_of, places, numbers_of = {}, set(), defaultdict(list)
    for table in tables:
        if shard := SHARD.fullmatch(table):
            numbers_of[shard["start"], int(shard["count"])].append(int(shard["number"]))
        folder, name = posixpath.split(shard["start"] if shard else posixpath.splitext(table)[0])
        if METADATA_FILE.search(table) or part_meant_by(posixpath.basename(folder)):
            folder, name = posixpath.split(folder)
        word_of[table] = name
        places.add(folder)
    for (start, count), numbers in numbers_of.items():
        if len(numbers) != count or len(set(numbers)) != count:
            raise InputError(
                f"it has {len(numbers)} files for the {count} shards of {start!r}. Download it again, or list the "
                "files to read in `tables`."
            )
    if len(places) > 1:
        raise InputError(
            f"its tables lie in several folders ({abbreviate_list(sorted(each or '.' for each in places))}), which may "
            "hold versions of the same images. Name one folder in `path`, or list the files to read in `tables`."
        )
    # A name such as `knees-testset` hints at a part too. Its rows then ask for `part_names`, instead of being pooled.
    # One name alone says nothing: an undivided dataset is uploaded as `train`, and may name its parts in a column.
    words = set(word_of.values())
    has_parts = len(words) > 1 and any(part_meant_by(word) or HINT_AT_PART.search(word) for word in words)
    return dict(word_of) if has_parts else dict.fromkeys(word_of)


@dataclass(frozen=True)
class ImageColumn:
    """A column of a Parquet file whose cells are image files: their bytes, or a struct of `bytes` and `path`."""

    file: Path
    heading: str
    fields: tuple[str, ...]  # those of the struct, if it is one

    @classmethod
    def find(cls, file: Path, table: pd.DataFrame, name: str) -> "ImageColumn | None":
        """Return the column of this name, unless it is an ordinary one. `table` has been read from the file."""
        import pyarrow as pa

        with file.open("rb") as opened:
            if opened.read(4) != b"PAR1":
                return None
        with _open(file) as parquet:
            schema = parquet.schema_arrow
        column = schema.field(list(table.columns).index(find_column(table, name)))
        fields = tuple(each.name for each in column.type) if pa.types.is_struct(column.type) else ()
        content = column.type.field("bytes").type if "bytes" in fields else column.type
        if content not in (pa.binary(), pa.large_binary(), pa.binary_view()):
            return None
        return cls(file, column.name, fields)

    def contents(self) -> Iterator[bytes | None]:
        return self._values("bytes")

    def paths(self, table: pd.DataFrame) -> list[str]:
        """Return the name of the file that each row's image came from, or "" if that is not recorded."""
        paths = list(self._values("path")) if "path" in self.fields else None
        return [str(paths[number - FIRST_ROW] or "") if paths else "" for number in table.index]

    def _values(self, field: str) -> Iterator[Any]:
        with _open(self.file) as parquet:
            columns = [f"{self.heading}.{field}" if self.fields else self.heading]
            # Asked for all row groups at once, pyarrow holds on to more and more of them.
            for group in range(parquet.num_row_groups):
                for batch in parquet.iter_batches(IMAGES_AT_ONCE, [group], columns, use_threads=False):
                    yield from (batch[0].flatten()[0] if self.fields else batch[0]).to_pylist()


def ids_of_images(paths: list[str], table: pd.DataFrame) -> list[str]:
    """Return the paths if they tell the images apart, and else the rows' numbers. Often only the name was kept."""
    are_distinct = all(paths) and len({fold_case(without_extension(path)) for path in paths}) == len(paths)
    return paths if are_distinct else [f"row_{number}" for number in table.index]


def find_embedded(cell_at: dict[str, tuple[ImageColumn, int]], accepts_dicom: bool, rows: list[Row]) -> FoundFiles:
    """Locate the images of rows that are in their files' order. `cell_at` gives each one's column and row number."""

    def read(content: bytes) -> tuple[str, bytes]:
        if is_dicom(content) and not accepts_dicom:
            raise InputError(
                "the patients of DICOM files inside Parquet are not read from their tags. Name them in `group_column`, "
                "and set `group_tag: null`. If no patient has several images, set `group_column: null` too."
            )
        return hashlib.sha256(content).hexdigest()[:32], content

    def iterate() -> Iterator[ImageToRead | Dropped]:
        for column, its_rows in groupby(rows, lambda row: cell_at[row.where][0]):
            cells = enumerate(column.contents(), FIRST_ROW)
            for row in its_rows:
                if content := next(cell for number, cell in cells if number == cell_at[row.where][1]):
                    yield ImageToRead(row.where, row.where, partial(read, content))
                else:
                    yield Dropped(row.where, problem_of("empty cell", "its cell holds no image"))

    columns = {column.file: column.heading for column, _ in cell_at.values()}
    states = [LocalFolder(file.parent).state(file.name) for file in columns]
    stamp = repr((states, list(columns.values()), accepts_dicom, [cell_at[row.where][1] for row in rows]))
    return FoundFiles(
        iterate, hashlib.sha256(stamp.encode()).hexdigest(), total_bytes=sum(each.size for each in states)
    )


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:  # These keep it from reading ahead.
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({error})") from None
