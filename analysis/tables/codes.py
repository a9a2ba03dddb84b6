"""Recognise the numbers among a column's grades that look like codes for "ungradable", such as 9 and -1."""

from collections.abc import Iterable

MAX_CODES = 3  # at each end of the scale
USUAL_CODES = {-999, -99, -9, -1, 9, 99, 999, 9999}
LONGEST_GRADING = 10  # Whole numbers that span more than this are taken for measurements.


def stray_codes(grades: Iterable[int]) -> list[int]:
    """Return the values that stand apart from the scale which the others make, in ascending order.

    Those are a few negative values beside a scale that is not, and a few values beyond a wide gap at either end.
    """
    values = sorted(set(grades))
    negative = [value for value in values if value < 0]
    is_centred = len(negative) > 1 and values[0] == -values[-1]  # such as a scale from -2 to 2
    if is_centred or len(negative) > MAX_CODES or 2 * len(negative) >= len(values):
        negative = []
    values = values[len(negative) :]
    high = _beyond_a_gap(values)
    mirrored = [-value for value in reversed(values) if value not in high]
    return sorted([*negative, *high, *(-value for value in _beyond_a_gap(mirrored))])


def codes_among_measurements(measurements: Iterable[float]) -> list[int]:
    """Return the values that look like codes, in ascending order. Measurements have outliers, so few are suspected."""
    values = set(measurements)
    stray = values & {*stray_codes(map(round, values))}
    if not (others := values - stray - USUAL_CODES):
        return sorted(map(int, stray))
    low, high = min(others), max(others)
    if high - low > LONGEST_GRADING or any(value % 1 for value in others):
        stray = {value for value in stray if value in USUAL_CODES or (value < 0 and -1 in stray)}
    if low < 0:  # Where other values are negative, -1 is a measurement too.
        stray = {value for value in stray if value > 0}
    reach = max(high - low, 4) / 2
    return sorted(map(int, stray | {code for code in values & USUAL_CODES if not low - reach <= code <= high + reach}))


def _beyond_a_gap(values: list[int]) -> list[int]:
    """Return the last few of these ascending values, if a wide gap parts them from a run that is mostly filled."""
    for n_codes in range(min(MAX_CODES, len(values) // 2), 0, -1):
        scale, codes = values[:-n_codes], values[-n_codes:]
        span, n_skipped = scale[-1] - scale[0] + 1, codes[0] - scale[-1] - 1
        # One skipped value is usually a rare grade, and so are a few on a long scale such as ages.
        is_wide = n_skipped >= max(2, span / 10) or (n_skipped and codes == [9])
        if is_wide and len(scale) > max(1, span / 2):
            return codes
    return []
