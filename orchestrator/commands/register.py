"""`ordsweep register`: turn the best run of each dataset into a registered model."""

import re

from analysis.errors import InputError, raise_if_problems
from analysis.studies.options import ReportOptions
from orchestrator.models.choosing import RunFilter
from orchestrator.models.registering import RegisteredModel, register_sweep
from orchestrator.models.safeguards import CalibrationRequest
from orchestrator.store.home import Home, PathLike
from orchestrator.store.packed_datasets import open_sweep
from orchestrator.targets.choosing import open_target


def register(
    name: str,
    *,
    dataset: str | None = None,
    architecture: str | None = None,
    method: str | None = None,
    metric: str | None = None,
    run: str | None = None,
    alias: str | None = None,
    ensemble: bool = False,
    refer_from: str | int | None = None,
    sensitivity: float | None = None,
    coverage: float | None = None,
    calibrate_on: PathLike | None = None,
    same_patients: bool | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> list[RegisteredModel]:
    """Register each dataset's best run, chosen on validation images, and return the models.

    With `ensemble`, the model averages all the runs of that run's architecture and method. Its ranges and its threshold
    for referral are fitted on its validation images, or on the labelled images `calibrate_on`. `same_patients` says
    whether patients there who are named like the study's are the same people.

    If a dataset has no usable run, the other datasets' models are still registered before an InputError is raised.
    """
    if alias is not None and (
        not re.fullmatch(r"[\w-]{1,255}", alias, re.A) or re.fullmatch(r"(?i)latest|v?\d+", alias)
    ):
        raise InputError(
            f"{alias!r} cannot be an alias. An alias consists of letters, digits, _ and -, "
            "and cannot be `latest` or look like a version, such as 2 or v2."
        )
    images = None
    if calibrate_on is not None:
        from orchestrator.models.calibration_images import CalibrationImages

        images = CalibrationImages(calibrate_on, Home(home).datasets, same_patients)
    elif same_patients is not None:
        raise InputError("--same-patients is about the images of --calibrate-on. Leave it out.")
    with open_target(Home(home), cluster, name) as target, target.home.keeping_files():
        target.home.client_for_writing()
        stored = open_sweep(target.home, name)
        run_filter = RunFilter(dataset, architecture, method, metric, run, ensemble)
        options = ReportOptions(refer_from=refer_from, sensitivity=sensitivity, coverage=coverage)
        request = CalibrationRequest.of(options, stored.plan, images)
        models, problems = register_sweep(stored, run_filter, alias, target.home, request)
        target.save_store()  # The user may shut the cluster down next, so the store is saved at once.
    raise_if_problems(problems, advice="\n".join(f"This model was still registered: {model.uri}" for model in models))
    return models
