"""Standard output, which gets the commands' results. Users' text is printed as it is, and never read as markup."""

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False)


def print_line(text: str = "") -> None:
    console.print(text, soft_wrap=True)
