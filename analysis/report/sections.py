"""The pieces from which the page is built."""

from dataclasses import dataclass, field

from analysis.report.display_tables import Table
from analysis.report.figures.canvas import Picture

MAX_ROWS_UNFOLDED = 16  # A longer table is hidden until the reader clicks its title.


@dataclass(frozen=True)
class Subsection:
    """A piece of a section, shown as paragraphs, then figures, then tables. If it has a title, it can be folded."""

    title: str = ""
    paragraphs: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    folded: bool = False  # whether only its title shows when the page opens
    on_page: bool = True  # If not, its tables are only in the LaTeX file.


@dataclass(frozen=True)
class Section:
    anchor: str  # the id of its HTML element
    title: str
    subsections: list[Subsection]
    folded: bool = False


def unless_long(title: str, tables: list[Table]) -> Subsection:
    """Show the tables as they are, or folded under the title if they are long."""
    is_long = sum(len(table.rows) for table in tables) > MAX_ROWS_UNFOLDED
    return Subsection(title if is_long else "", tables=tables, folded=is_long)
