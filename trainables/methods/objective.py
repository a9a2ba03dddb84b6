"""Apply a method's loss: with the extras that it asks for, to labels or to soft targets, and term by term."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from analysis.errors import InputError

LossFunction = Callable[..., Tensor | Mapping[str, Tensor]]

MAX_TERMS = 8
TERM_NAME = re.compile(r"[a-z][a-z0-9_]{0,29}")
UNNAMED = ""  # the name of the one term of a loss that returns a number


class Forward(NamedTuple):
    """What a forward pass gives to the loss. Each tensor has a row for each case of the whole batch."""

    outputs: Tensor
    targets: Tensor  # the labels, or soft targets: those of a batch transform, or the shares of raters' votes
    features: Tensor
    head: nn.Module


def extras_of(loss: Callable) -> set[str]:
    """Return which of `features` and `head` a loss takes. With a default such as 3, it is a parameter instead."""
    return {
        name
        for name, argument in inspect.signature(loss).parameters.items()
        if name in ("features", "head") and (argument.default is argument.empty or argument.default is None)
    }


class Objective:
    """One loss, and the weights of the classes."""

    def __init__(self, loss: LossFunction, class_weights: Tensor) -> None:
        self._loss, self._class_weights, self.extras = loss, class_weights, extras_of(loss)

    def terms(
        self,
        outputs: Tensor,
        targets: Tensor,
        features: Tensor | None = None,
        head: nn.Module | None = None,
        *,
        summed: bool = False,
        class_weights: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the loss's terms by name. `targets` holds N labels, or N x Q soft targets.

        With soft targets, the loss gets each case once for each class, weighted by that class's share of its target.
        For a loss that is defined for single images, the result is its expected value under the targets.
        """
        labels, weights = targets, self.weights(targets, class_weights)
        if targets.ndim == 2:
            n_cases, n_classes = targets.shape
            labels = torch.arange(n_classes, device=targets.device).repeat(n_cases)
            outputs = _each_row_repeated(outputs, n_classes)
            if features is not None and "features" in self.extras:
                features = _each_row_repeated(features, n_classes)
        extras = {name: {"features": features, "head": head}[name] for name in self.extras}
        return _named(self._loss(outputs, labels, weights if summed else weights / weights.sum(), **extras))

    def weights(self, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Return the weight of each row that the loss gets, before any scaling. `class_weights` replace its own."""
        of_classes = self._class_weights if class_weights is None else class_weights
        return (targets * of_classes).flatten() if targets.ndim == 2 else of_classes[targets]


def total(value: Tensor | Mapping[str, Tensor]) -> Tensor:
    """Return the number that is trained on, given what a loss returned."""
    first, *others = value.values() if isinstance(value, Mapping) else [value]
    return sum(others, first)


def _each_row_repeated(rows: Tensor, times: int) -> Tensor:
    return rows[:, None].expand(-1, times, *rows.shape[1:]).flatten(0, 1)


def _named(value: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Check what a loss returned, without reading any value from the device."""
    if not isinstance(value, Mapping):
        if not _is_one_number(value):
            raise InputError("a loss must return one number, such as `weights @ per_image`, or a dictionary of them")
        return {UNNAMED: value}
    if not 1 <= len(value) <= MAX_TERMS:
        raise InputError(f"a loss may return 1 to {MAX_TERMS} named terms, not {len(value)}")
    for name, term in value.items():
        if not (isinstance(name, str) and TERM_NAME.fullmatch(name)):
            raise InputError(
                f"a term of a loss cannot be named {name!r}. Start with a lower-case letter, and use at most 30 "
                "lower-case letters, digits and underscores."
            )
        if not _is_one_number(term):
            raise InputError(f"the term {name!r} must be a tensor of one number, such as `weights @ per_image`")
    return dict(value)


def _is_one_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0
