import pandas as pd

from analysis.tables.csv_files import write_csv


def test_formulas_become_text_and_numbers_stay_numbers(tmp_path):
    write_csv(pd.DataFrame({"=h": ["=1+1", "@x", "-1", "1-off"], "n": [-0.5, 1, 2, 3]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["'=h,n", "'=1+1,-0.5", "'@x,1.0", "-1,2.0", "1-off,3.0"]


def test_grades_that_are_only_signs_stay_as_they_are(tmp_path):
    write_csv(pd.DataFrame({"label": ["-", "+/-", "+", "++", "+A1", "+1+1"]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["label", "-", "+/-", "+", "++", "'+A1", "'+1+1"]
