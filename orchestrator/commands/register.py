"""`ordsweep register`: turn the best run of each dataset into a registered model."""

import re

from analysis.errors import InputError, raise_if_problems
from analysis.results.runs import StoredSweep
from orchestrator.registry.choosing import RunFilter
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target


def register(
    name: str,
    *,
    dataset: str | None = None,
    architecture: str | None = None,
    method: str | None = None,
    metric: str = "qwk",
    run: str | None = None,
    alias: str | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> list[RegisteredModel]:
    """Choose on validation data, and register. A dataset that has no model does not hold up the others."""
    if alias is not None and (
        not re.fullmatch(r"[\w-]{1,255}", alias, re.A) or re.fullmatch(r"(?i)latest|v?\d+", alias)
    ):
        raise InputError(f"an alias is letters, digits, _ and -, and neither `latest` nor a version; not {alias!r}")
    with open_target(Home(home), cluster, name) as target:
        stored = StoredSweep(target.home.client(), name)
        models, problems = register_sweep(stored, RunFilter(dataset, architecture, method, metric, run), alias)
        target.save_store()  # `ray down` may come next
    raise_if_problems(problems, advice="\n".join(f"Registered all the same: {model.uri}" for model in models))
    return models
