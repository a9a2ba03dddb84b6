"""An option means the same as a flag's text, as a Python value and as a key of a sweep file."""

import pytest

from analysis.errors import InputError
from analysis.studies.options import ReportOptions
from orchestrator.sweep.report_settings import ReportSettings


def test_the_text_of_flags_gives_the_values_that_python_does():
    text = {"metrics": "qwk, mae", "margin": ["qwk:0.01,a:b:2", "mae:1"], "ss_type": "2", "coverage": "0.8"}
    values = {"metrics": ("qwk", "mae"), "margin": {"qwk": 0.01, "a:b": 2, "mae": 1}, "ss_type": 2, "coverage": 0.8}
    assert ReportOptions.parse(text) == ReportOptions.parse(values | {"rule": None})
    assert ReportOptions.parse({"classes": range(3)}).classes == [0, 1, 2]
    assert ReportOptions.parse(text).given() == values | {"metrics": ["qwk", "mae"]}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"metrix": "qwk"}, "Did you mean 'metric'"),
        ({"metrics": ""}, "--metrics"),
        ({"sensitivity": "90"}, "--sensitivity"),
        ({"coverage": "nan"}, "--coverage"),
        ({"refer_from": True}, "--refer-from"),
        ({"margin": ["0.01"]}, "--margin"),
        ({"settle": ["qwk:-1"]}, "--settle"),
        ({"ss_type": 1}, "--ss-type"),
        ({"rule": "mod"}, "'mode'"),
        ({"repeats": "seeds", "test_share": 0.2}, "--repeats"),
    ],
)
def test_a_bad_value_is_refused_by_the_name_of_its_flag(options, named):
    with pytest.raises(InputError, match=named):
        ReportOptions.parse(options)


def test_a_flag_overrides_the_sweep_file_and_its_first_metric_leads():
    section = ReportSettings(refer_from=2, metric="qwk", pictures=True, coverage=0.8).model_dump(exclude_none=True)
    options = ReportOptions.parse({"metrics": "mae,qwk", "pictures": False}).with_defaults(section)
    assert options.given() == {"refer_from": "2", "metrics": ["mae", "qwk"], "pictures": False, "coverage": 0.8}
