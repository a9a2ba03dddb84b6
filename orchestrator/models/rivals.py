"""Check that two models can be compared, for `evaluate --against`."""

from dataclasses import replace

from analysis.errors import InputError, abbreviate_list
from analysis.options import flag_of
from analysis.studies.options import ReportOptions, with_targets_of
from orchestrator.models.description import read_weights
from orchestrator.models.evaluation import Model
from orchestrator.models.intake import KINDS_IN_WORDS


def as_rival(other: Model, model: Model) -> Model:
    """Return `other` under a name of its own. Raise an InputError if it cannot be compared with `model`."""
    if _are_the_same(model, other):
        raise InputError(
            f"the same model is given twice, as {model.name} and as {other.name}. Name another version with --against, "
            "or leave that out."
        )
    if other.name == model.name:
        other = replace(other, name=f"{other.name} (--against)")  # Many models are exported as "model".
    own, its = model.description.intake, other.description.intake
    if own.classes != its.classes:
        raise InputError(
            f"the models grade on different scales, so their scores cannot be compared. {model.name} has the classes "
            f"{abbreviate_list(own.classes, 40)}, and {other.name} has {abbreviate_list(its.classes, 40)}. "
            "Evaluate each by itself."
        )
    if (own.file_kind, own.unit) != (its.file_kind, its.unit):
        kinds = [f"{'cases of ' * (each.unit == 'case')}{KINDS_IN_WORDS[each.file_kind]}" for each in (own, its)]
        raise InputError(
            f"{model.name} grades {kinds[0]}, and {other.name} grades {kinds[1]}. Evaluate each by itself."
        )
    return other


def with_shared_targets(models: list[Model], options: ReportOptions) -> ReportOptions:
    """Take the targets that the options lack from the models. They must agree, since a report has one set."""
    own = [with_targets_of(each.description.calibration, each.description.classes, options).given() for each in models]
    for name in own[0]:
        if own[-1].get(name, own[0][name]) != own[0][name]:
            raise InputError(
                f"{models[0].name} was registered with {flag_of(name)} {own[0][name]}, and {models[-1].name} with "
                f"{own[-1][name]}. Choose one with {flag_of(name)}. The other model's threshold or ranges are then "
                "cross-fitted for it."
            )
    return options.parse(own[-1] | own[0])


def _are_the_same(a: Model, b: Model) -> bool:
    a_facts, b_facts = (each.description.model_dump_json(exclude={"torch"}) for each in (a, b))
    return a_facts == b_facts and read_weights(a.folder) == read_weights(b.folder)
