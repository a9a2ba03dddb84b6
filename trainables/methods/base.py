"""What a method is: a head, one or more loss stages, and a default decision rule."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from analysis.errors import InputError, describe_unknown
from analysis.scoring.decisions import RULES, OutputKind
from trainables.methods.heads import HEADS, Head
from trainables.methods.losses import LOSSES, LossFunction
from trainables.networks.backbones import Backbone

USUAL_RULES = {"distribution": "mode", "exceedance": "nearest_code", "score": "rounded_mean"}
# The second paper changes its loss after 150 of 250 epochs.
FIRST_STAGE_SHARE = 0.6


class Parameter(NamedTuple):
    type: Any
    default: Any


@dataclass(frozen=True, kw_only=True)
class Method:
    """Heads and losses are given by name or as objects. Two losses are two stages of training, one after the other."""

    loss: str | LossFunction | tuple[str | LossFunction, str | LossFunction]
    head: str | type[Head] = "softmax"
    rule: str | None = None  # unset: the usual one for the head's kind of output
    defaults: Mapping[str, Any] = field(default_factory=dict)  # in place of the head's and the losses' own
    description: str = ""
    source: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.head, str) and self.head not in HEADS:
            raise InputError(describe_unknown("head", self.head, HEADS))
        if getattr(self._head, "kind", None) not in USUAL_RULES:
            raise InputError(f"a head needs a `kind`, one of: {', '.join(USUAL_RULES)}")
        if not 1 <= len(self._stages) <= 2:
            raise InputError("a method has one loss, or two for two stages")
        for name in (loss for loss in self._stages if isinstance(loss, str)):
            if name not in LOSSES:
                raise InputError(describe_unknown("loss", name, LOSSES))
            if LOSSES[name].kind != self.kind:
                raise InputError(
                    f"the loss {name} takes {LOSSES[name].kind} outputs, and the head gives {self.kind} ones"
                )
            if (needed := LOSSES[name].head) and not issubclass(self._head, HEADS[needed]):
                raise InputError(f"the loss {name} is defined only for the head {needed}")
        self.check_rule(self.default_rule)
        for name in self.defaults.keys() - self.parameters.keys():
            raise InputError(describe_unknown("parameter", name, self.parameters))

    @property
    def kind(self) -> OutputKind:
        return self._head.kind

    @property
    def default_rule(self) -> str:
        return self.rule or USUAL_RULES[self.kind]

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The keyword-only arguments of the head and the losses."""
        parts: list[Callable] = [self._head, *self._functions]
        found: dict[str, Parameter] = {}
        for name, each in (item for part in parts for item in _keywords(part).items()):
            if found.setdefault(name, each) != each:
                raise InputError(f"two parts of the method have a parameter named {name!r}, with different meanings")
        if len(self._stages) > 1:
            found["switch_epoch"] = Parameter(Annotated[int, Field(ge=1)] | None, None)
        return {name: each._replace(default=self.defaults.get(name, each.default)) for name, each in found.items()}

    def with_loss(self, loss: str) -> "Method":
        of_head = _keywords(self._head)
        return replace(self, loss=loss, defaults={key: value for key, value in self.defaults.items() if key in of_head})

    def check_rule(self, rule: str) -> None:
        if rule not in RULES:
            raise InputError(describe_unknown("rule", rule, RULES))
        if not RULES[rule].fits(self.kind):
            fitting = " or ".join(name for name in RULES if RULES[name].fits(self.kind))
            raise InputError(f"the rule {rule} needs probabilities, and the head gives only a score. Use {fitting}.")

    def resolved(self, given: Mapping[str, Any], max_epochs: int) -> dict[str, Any]:
        """A value for every parameter."""
        values = {name: given.get(name, each.default) for name, each in self.parameters.items()}
        if len(self._stages) > 1:
            values["switch_epoch"] = switch = values["switch_epoch"] or max(1, int(FIRST_STAGE_SHARE * max_epochs))
            if switch >= max_epochs:
                raise InputError(f"its second loss would start after epoch {switch}, but `max_epochs` is {max_epochs}")
        return values

    def build_head(self, backbone: Backbone, n_classes: int, values: Mapping[str, Any]) -> Head:
        return _bound(self._head, values)(backbone, n_classes)

    def build_losses(self, values: Mapping[str, Any]) -> list[LossFunction]:
        return [_bound(function, values) for function in self._functions]

    @property
    def _head(self) -> type[Head]:
        return HEADS[self.head] if isinstance(self.head, str) else self.head

    @property
    def _stages(self) -> tuple[str | LossFunction, ...]:
        return tuple(self.loss) if isinstance(self.loss, tuple | list) else (self.loss,)

    @property
    def _functions(self) -> list[LossFunction]:
        return [LOSSES[loss].function if isinstance(loss, str) else loss for loss in self._stages]


def _keywords(part: Callable) -> dict[str, Parameter]:
    found = {}
    for name, argument in inspect.signature(part, eval_str=True).parameters.items():
        if argument.kind is argument.KEYWORD_ONLY:
            if argument.default is argument.empty:
                raise InputError(f"the parameter {name!r} needs a default")
            # Values arrive as text, so an argument without an annotation takes the type of its default.
            annotated = argument.annotation is not argument.empty
            found[name] = Parameter(argument.annotation if annotated else type(argument.default), argument.default)
    return found


def _bound(part: Callable, values: Mapping[str, Any]) -> Callable:
    return partial(part, **{name: values[name] for name in _keywords(part)})
