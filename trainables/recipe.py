"""The `training:` settings of a sweep file. The defaults are those of Barbero-Gómez et al. (2022)."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field

from analysis.errors import InputError
from trainables.data.source import Size
from trainables.settings import Settings


class Augmentation(Settings):
    """Random changes that are drawn anew for each training image.

    Validation and test images are only cropped, and always at their centre.
    """

    crop: Size | None = None
    rotate: float = Field(default=0.0, ge=0, le=180)  # the largest angle in either direction, in degrees
    shift: float = Field(default=0.0, ge=0, lt=1)  # the largest shift, as a share of the image's side
    zoom: float = Field(default=0.0, ge=0, lt=1)  # the magnification lies between 1 - zoom and 1 + zoom
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"


class Recipe(Settings):
    """The settings for training one network.

    Some defaults depend on other settings or on the architecture. Those are None until `resolved` fills them in.
    """

    optimizer: Literal["adam", "sgd"] = "adam"
    momentum: float | None = Field(default=None, ge=0, lt=1)  # Nesterov momentum, for sgd only
    lr: float = Field(default=1e-4, gt=0)
    schedule: Literal["constant", "step", "cosine"] | None = None
    lr_steps: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] | None = None
    lr_factor: float | None = Field(default=None, gt=0)  # multiplies `lr` after each epoch in `lr_steps`
    batch_size: int = Field(default=72, ge=2)  # Batch normalisation cannot train on a single image.
    max_epochs: int = Field(default=200, ge=1)
    patience: int | None = Field(default=5, ge=1)
    monitor: str | None = "val_loss"  # the value that chooses the best epoch; None keeps the last epoch
    weight_decay: float | None = Field(default=None, ge=0)
    class_weights: Literal["none", "exponential", "balanced"] = "exponential"
    class_weight_constant: float | None = Field(default=None, ge=0)
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    reduction: Literal["sum", "mean"] | None = None
    standardize: bool = False  # whether to scale each channel of each image to zero mean and unit variance
    augment: Augmentation | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"  # applies only to the trunk, during training

    @property
    def monitored_metric(self) -> str | None:
        """The name of the metric that chooses the best epoch, or None if `monitor` names no metric."""
        return None if self.monitor in (None, "val_loss") else str(self.monitor).removeprefix("val_")

    def resolved(self, default_weight_decay: float) -> Self:
        """Return a copy in which the defaults that depend on other settings are filled in.

        A setting that would have no effect is refused, because whoever wrote it expects an effect.
        """
        schedule = self.schedule or ("step" if self.lr_steps else "constant")
        if self.momentum is not None and self.optimizer != "sgd":
            raise InputError("`momentum` is for `optimizer: sgd` only. Remove it, or choose that optimiser.")
        if self.class_weight_constant is not None and self.class_weights != "exponential":
            raise InputError(
                "`class_weight_constant` is for `class_weights: exponential` only. Remove it, or choose those weights."
            )
        if (schedule == "step") != bool(self.lr_steps) or (self.lr_factor and not self.lr_steps):
            raise InputError(
                "`schedule: step` and `lr_factor` go with `lr_steps`, the list of epochs after which the learning rate "
                "drops. Neither works without `lr_steps`, and `lr_steps` works with no other schedule."
            )
        if self.monitor is None and self.patience is not None:
            raise InputError("`monitor: null` keeps the last epoch, so it needs `patience: null` too")
        defaults = {
            "schedule": schedule,
            "momentum": 0.9 if self.optimizer == "sgd" else None,
            "class_weight_constant": 3e-5 if self.class_weights == "exponential" else None,
            "lr_factor": 0.1 if self.lr_steps else None,
            "weight_decay": float(default_weight_decay),
            "reduction": "mean" if self.optimizer == "sgd" else "sum",
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def lr_at(self, epoch: int) -> float:
        """Return the learning rate for an epoch. Epochs are counted from 1."""
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (epoch - 1) / self.max_epochs)) / 2
        return self.lr * (self.lr_factor or 1) ** sum(epoch > step for step in self.lr_steps or ())
