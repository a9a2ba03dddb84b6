"""Print progress and warnings on standard error. Results go to standard output instead, through `cli.printing`."""

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def format_duration(seconds: float) -> str:
    """Format a duration in a unit that suits its length, such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
