import pytest

from analysis.errors import InputError, problem_at, problem_of, raise_if_problems


def test_problems_are_grouped_by_their_kind_and_not_by_their_words():
    ending = "Correct it, or else leave the cell empty."
    many = [problem_at(f"row {n}", problem_of("many", f"{'a b c d e f g'[:n]}. {ending} {'x' * n}")) for n in range(9)]
    few = [problem_of("few", f"row {n}: it is rare. {ending} ") for n in range(2)]
    with pytest.raises(InputError) as raised:
        raise_if_problems([*many, *few, *(problem_at(f"row {n}", "it is empty") for n in range(7))])
    message = str(raised.value)
    assert [message.count(text) for text in ("18 problems", "9 are alike", "7 are alike", "it is rare")] == [1, 1, 1, 2]
