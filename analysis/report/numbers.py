"""How numbers are written for a reader. The CSV files keep every digit."""

import math

MISSING = "n/a"


def format_number(number: float, signed: bool = False) -> str:
    """Four decimals at the size of a kappa, fewer for large numbers, and an exponent for tiny ones."""
    if not math.isfinite(number):
        return MISSING
    sign = "+" if signed else ""
    if number and not 5e-5 <= abs(number) < 1e9:
        return f"{number:{sign}.1e}"
    decimals = 4 if abs(number) < 10 else 2 if abs(number) < 1000 else 1
    return f"{number + 0.0:{sign}.{decimals}f}"


def p_value(p: float) -> str:
    if not math.isfinite(p):
        return MISSING
    return "<1e-16" if p < 1e-16 else f"{p:.1e}".replace("e-0", "e-") if p < 1e-4 else f"{p:.4f}"


def p_equals(p: float) -> str:
    text = p_value(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def probability(p: float) -> str:
    return MISSING if not math.isfinite(p) else ">0.999" if p > 0.999 else "<0.001" if p < 0.001 else f"{p:.3f}"


def join_with_and(names: list[str], most: int = 30) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
