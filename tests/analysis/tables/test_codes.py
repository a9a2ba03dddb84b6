import pytest

from analysis.tables.codes import codes_among_measurements, stray_codes


@pytest.mark.parametrize(
    ("scale", "codes"),
    [
        (range(5), []),
        (range(5), [9]),
        (range(5), [-1]),
        (range(5), [-9, -1, 8, 9, 99]),
        (range(2), [-1]),
        (range(2), [9]),
        (range(1, 8), [9]),
        ([0, 1, 2, 4], []),
        ([0, 1, 2, 4], [9]),
        (range(18, 70), [0, 999]),
        ([*range(18, 70), 72, 75, 80], []),
        (range(-2, 3), []),
        (range(-8, 3), []),
        ([0, 10, 20, 30], []),
        ([3], []),
        ([], []),
    ],
)
def test_codes_are_told_from_the_scale(scale, codes):
    assert stray_codes([*scale, *codes, *scale]) == codes


@pytest.mark.parametrize(
    ("measurements", "codes"),
    [
        (range(5), [9]),
        (range(5), [8]),
        (range(155, 446, 5), [-1, 999]),
        ([0.1, 0.4, 0.9], [99]),
        ([*range(18, 91), 103], []),
        (range(120), []),
        (range(18, 90), [-2, -1]),
        (range(-9, 30), []),
        ([-1, -0.5, 0, 1.5, 2, 3.25, 4], []),
        (range(9, 1000, 90), []),
    ],
)
def test_codes_among_measurements(measurements, codes):
    assert codes_among_measurements([*measurements, *codes]) == codes
