import pytest

from analysis.tabular.codes import stray_codes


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
