"""What one trial is, and its id. No torch here, so that planning and queueing stay light."""

from typing import Literal

from pydantic import Field

from trainables.data.splits import Splitting
from trainables.settings import Settings, content_hash

# Raise this when a change to the code gives an existing trial a different experiment: every id then changes.
NUMERICS_VERSION = 1


class Recipe(Settings):
    """The `training:` settings. The defaults are the first paper's."""

    optimizer: Literal["adam"] = "adam"
    lr: float = Field(default=1e-4, gt=0)
    batch_size: int = Field(default=72, ge=2)  # batch normalisation cannot train on one image
    max_epochs: int = Field(default=200, ge=1)
    patience: int | None = Field(default=5, ge=1)
    weight_decay: float | None = Field(default=None, ge=0)  # unset: the architecture's own
    class_weights: Literal["none", "exponential"] = "exponential"
    class_weight_constant: float = Field(default=3e-5, ge=0)
    reduction: Literal["sum", "mean"] = "sum"
    precision: Literal["float32"] = "float32"


class Trial(Settings):
    """Everything that decides a result, and nothing else: no path, display name or resource."""

    fingerprint: str
    architecture: str
    method: str
    recipe: Recipe
    splitting: Splitting
    split: int

    @property
    def id(self) -> str:
        return content_hash([self.cell_id, self.split])

    @property
    def cell_id(self) -> str:
        """Shared by the trials that differ only in their split."""
        # Unset optional settings stay out, so that a later release can add one without renaming every trial.
        return content_hash([NUMERICS_VERSION, self.model_dump(exclude={"split"}, exclude_none=True)])

    def seed(self, purpose: str) -> int:
        """A seed that every method shares on this split, so that methods meet on equal terms."""
        return int(content_hash([self.splitting.seed, self.split, purpose]), 16) >> 1
