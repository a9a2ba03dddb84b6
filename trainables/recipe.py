"""The `training:` settings. The defaults are the first paper's."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field

from analysis.errors import InputError
from trainables.data.source import Size
from trainables.settings import Settings


class Augmentation(Settings):
    """Drawn anew for each training image. Validation and test images get only the central crop."""

    crop: Size | None = None
    rotate: float = Field(default=0.0, ge=0, le=180)  # degrees, each way
    shift: float = Field(default=0.0, ge=0, lt=1)  # a share of the image's side
    zoom: float = Field(default=0.0, ge=0, lt=1)
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"


class Recipe(Settings):
    """An unset value follows from the others, or from the architecture; `resolved` fills it in."""

    optimizer: Literal["adam", "sgd"] = "adam"
    momentum: float | None = Field(default=None, ge=0, lt=1)  # Nesterov's, for sgd
    lr: float = Field(default=1e-4, gt=0)
    schedule: Literal["constant", "step", "cosine"] | None = None
    lr_steps: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] | None = None
    lr_factor: float | None = Field(default=None, gt=0)  # applied after each epoch in `lr_steps`
    batch_size: int = Field(default=72, ge=2)  # batch normalisation cannot train on one image
    max_epochs: int = Field(default=200, ge=1)
    patience: int | None = Field(default=5, ge=1)
    monitor: str | None = "val_loss"  # chooses the epoch; None keeps the last
    weight_decay: float | None = Field(default=None, ge=0)
    class_weights: Literal["none", "exponential", "balanced"] = "exponential"
    class_weight_constant: float | None = Field(default=None, ge=0)
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    reduction: Literal["sum", "mean"] | None = None
    standardize: bool = False  # each image's channels to zero mean and unit variance
    augment: Augmentation | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"  # of the trunk, in training

    @property
    def monitored_metric(self) -> str | None:
        return None if self.monitor in (None, "val_loss") else str(self.monitor).removeprefix("val_")

    def resolved(self, architectures_weight_decay: float) -> Self:
        """Refuses a setting that would have no effect, since its user expects one."""
        schedule = self.schedule or ("step" if self.lr_steps else "constant")
        if self.momentum is not None and self.optimizer != "sgd":
            raise InputError("`momentum` is for `optimizer: sgd`")
        if self.class_weight_constant is not None and self.class_weights != "exponential":
            raise InputError("`class_weight_constant` is for `class_weights: exponential`")
        if (schedule == "step") != bool(self.lr_steps) or (self.lr_factor and not self.lr_steps):
            raise InputError("`schedule: step` and `lr_factor` go with `lr_steps`, the epochs after which lr drops")
        if self.monitor is None and self.patience is not None:
            raise InputError("`monitor: null` keeps the last epoch, so it needs `patience: null` too")
        defaults = {
            "schedule": schedule,
            "momentum": 0.9 if self.optimizer == "sgd" else None,
            "class_weight_constant": 3e-5 if self.class_weights == "exponential" else None,
            "lr_factor": 0.1 if self.lr_steps else None,
            "weight_decay": float(architectures_weight_decay),
            "reduction": "mean" if self.optimizer == "sgd" else "sum",
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def lr_at(self, epoch: int) -> float:
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (epoch - 1) / self.max_epochs)) / 2
        return self.lr * (self.lr_factor or 1) ** sum(epoch > step for step in self.lr_steps or ())
