"""`ordsweep report`: write the statistical report of a sweep, a results file or a table of predictions.

This module imports neither torch nor Ray. It imports MLflow and the statistics only when it needs them, which an
unchanged sweep's report does not.
"""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.errors import InputError
from analysis.report.manifest import Report, Subject
from analysis.studies.from_scores.layouts import table_files
from analysis.studies.options import ContentOptions, ReportOptions, StatisticsOptions
from analysis.tables.cells import normalize_name
from analysis.tables.formats import TABLE_SUFFIXES
from orchestrator.store.home import Home, PathLike
from orchestrator.store.last_reports import Request, recall, remember, state_of
from orchestrator.store.report_folders import choose_folder, choose_sweep_folder, describe_options, table_source
from orchestrator.sweep.report_settings import read_name_and_report
from orchestrator.targets.choosing import open_target

if TYPE_CHECKING:
    from analysis.stored.runs import StoredSweep

Section = Mapping[str, Any]
SWEEP_SUFFIXES = (".yaml", ".yml")

# The options that each kind of input takes. Any other is refused, since it would have no effect.
SWEEP_OPTIONS = {*ContentOptions.model_fields, *StatisticsOptions.model_fields}
_TABLE_OPTIONS = {"sheet", "factors", "dataset", "split", "metrics", "metric"}
_TABLE_OPTIONS |= {"compare", "focus", "ss_type", "margin", "settle"}
SCORES_OPTIONS = _TABLE_OPTIONS | {"wide", "lower_is_better", "higher_is_better", "test_share", "repeats"}
PREDICTIONS_OPTIONS = _TABLE_OPTIONS | (SWEEP_OPTIONS - {"pictures", "focus_afterwards"})
PREDICTIONS_OPTIONS |= {"per_image", "group", "label_column", "raters", "drop_labels", "classes"}
PREDICTIONS_OPTIONS |= {"prediction_column", "probability_columns", "output_kind"}


@ReportOptions.as_keywords
def report(
    name_or_table: PathLike,
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> Report:
    """Write the report of a sweep, of a file or folder of results, or with `per_image=True` of predictions.

    A sweep is given by its name or its file.
    `options` are the command's options as keywords, such as `metrics=["qwk", "mae"]`.
    """
    name, path, resolved_home = os.fspath(name_or_table), Path(name_or_table).expanduser(), Home(home)
    report_options, folder = ReportOptions.parse(options), Path(out).expanduser() if out else None
    is_sweep_file = path.suffix.lower() in SWEEP_SUFFIXES
    is_table = path.is_file() or path.suffix.lower() in (*TABLE_SUFFIXES, ".zip")
    is_table = is_table or (path.is_dir() and (report_options.per_image or bool(table_files(path))))
    # A sweep can have a name such as study.csv, or share its name with a folder. Only a file comes before it.
    is_ambiguous = (is_sweep_file or is_table) and not (path.is_file() or report_options.per_image)
    if is_ambiguous and (cluster or _is_sweep(name, resolved_home)):
        is_sweep_file = is_table = False
    if is_table and not is_sweep_file:
        return _report_table(path, resolved_home, report_options, folder)
    name, section = read_name_and_report(path) if is_sweep_file else (name, None)
    if report_options.per_image and not is_sweep_file:
        raise InputError(
            f"--per-image needs a table of predictions, and there is no file {name}. "
            "If that is a sweep's name, leave the option out: a sweep's report always uses its answers for each image."
        )
    report_options.refuse_all_but(SWEEP_OPTIONS, "a sweep")
    request = Request(report_options, folder, section)
    with open_target(resolved_home, cluster, name) as target:
        if unchanged := recall(target.home, name, request):
            return unchanged[0]
        from orchestrator.store.packed_datasets import open_sweep

        target.home.client()  # Opening a store that has moved changes its state.
        before, stored = state_of(target.home, name), open_sweep(target.home, name)
        written = report_sweep(stored, target.home, *request)
        remember(target.home, stored.plan, before, request, written)
        return written


def _report_table(path: Path, home: Home, options: ReportOptions, folder: Path | None) -> Report:
    from analysis.report.folder import write_report
    from analysis.studies.from_predictions.reading import study_of_predictions
    from analysis.studies.from_scores.reading import study_of_scores

    if folder is not None and path.is_dir() and folder.resolve() == path.resolve():
        raise InputError(f"the report's tables would pass for methods in {path}. Choose another folder with --out.")
    if options.per_image:
        advice = (
            "Name each method's column instead, as in --prediction-column A,B." if options.wide else "Leave it out."
        )
        options.refuse_all_but(PREDICTIONS_OPTIONS, "a table of predictions", advice)
    else:
        advice = "Leave it out, or add --per-image if the table has a row for each image."
        options.refuse_all_but(SCORES_OPTIONS, "a results file", advice)
    results = (study_of_predictions if options.per_image else study_of_scores)(path, options)
    if folder is not None:
        return write_report(results, folder, path)
    usual = _usual_folder(home, path.stem.strip(".") or "table", options)
    if path.is_dir():
        usual = _usual_folder(home, results.name, options, "folder")
    subject = Subject(table_source(path, home), describe_options(options))
    return write_report(results, choose_folder(usual, subject), path, subject)


def _is_sweep(name: str, home: Home) -> bool:
    if name in home.submitted_sweeps():
        return True
    if "/" in name or not home.has_store:
        return False
    from analysis.stored.runs import find_experiment

    return find_experiment(home.client(), name) is not None


def report_sweep(
    stored: "StoredSweep",
    home: Home,
    options: ReportOptions,
    folder: Path | None = None,
    section: Section | None = None,
) -> Report:
    """Write a stored sweep's report. If no option was changed, also save the report in MLflow.

    `section` replaces the `report:` section with which the sweep was last run.
    """
    from analysis.report.folder import write_report
    from analysis.studies.from_sweep import study_of_sweep
    from orchestrator.models.choosing import default_choices
    from orchestrator.store.packed_datasets import pixels_in
    from orchestrator.store.sweep_artifacts import log_report

    section = stored.plan.report_section if section is None else section
    chosen = options.with_defaults(section)
    if normalize_name(options.compare or "method") != "method":  # The sweep file's focus is a method.
        chosen = chosen.with_changes(focus=options.focus)
    to_register = {
        name: each if isinstance(each, str) else each.trial for name, each in default_choices(stored).items()
    }
    results = study_of_sweep(stored, chosen, to_register)
    shown = replace(results, find_pixels=pixels_in(home, stored.plan)) if chosen.pictures else results
    if folder is None:
        usual = _usual_folder(home, stored.plan.name, options)
        folder, subject = choose_sweep_folder(home, usual, stored.experiment, stored.plan, options)
        written = write_report(shown, folder, None, subject)
    else:
        written = write_report(shown, folder)
    # MLflow's UI should show the sweep's standard report, and not a variation that somebody tried. A report
    # with --no-pictures counts as standard, because MLflow's copy never has pictures of patients.
    given, standard = (ReportOptions().with_defaults(each) for each in (section, stored.plan.report_section))
    is_standard = options in (ReportOptions(), ReportOptions(pictures=False)) and given == standard
    if is_standard and home.may_change(stored.experiment):
        with tempfile.TemporaryDirectory() as scratch:
            without_pictures = write_report(results, Path(scratch)) if chosen.pictures else written
            log_report(stored, without_pictures)
    return written


def _usual_folder(home: Home, name: str, options: ReportOptions, kind: str | None = None) -> Path:
    return home.report_folder("@".join(filter(None, [name, kind, options.rule])))
