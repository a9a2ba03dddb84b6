"""What one trial is, and its id. No torch here, so that planning and queueing stay light."""

from typing import Any

from pydantic import Field

from trainables.data.splits import Splitting
from trainables.recipe import Recipe
from trainables.settings import Settings, content_hash

# Raise this when a change to the code gives an existing trial a different experiment: every id then changes.
NUMERICS_VERSION = 1


class Plugin(Settings):
    """A user's Python file. A trial carries its text, which is how it reaches the workers and the id."""

    source: str
    file_name: str = Field(default="plugin.py", exclude=True)


class Trial(Settings):
    """Everything that decides a result, and nothing else: no path, display name or resource."""

    fingerprint: str
    architecture: str
    pretrained: bool = False
    method: str
    loss: str | None = None  # in place of the method's own
    parameters: dict[str, Any] = Field(default_factory=dict)  # the method's, defaults included
    rule: str | None = None  # only where it drives early stopping
    plugins: tuple[Plugin, ...] = ()  # only those that this trial uses
    recipe: Recipe
    splitting: Splitting
    split: int
    tuning_epochs: int | None = None  # a candidate in a search: it stops after so many, and has no test part

    @property
    def id(self) -> str:
        return content_hash([self.cell_id, self.split])

    @property
    def cell_id(self) -> str:
        """Shared by the trials that differ only in their split."""
        # Unset optional settings stay out, so that a later release can add one without renaming every trial.
        return content_hash([NUMERICS_VERSION, self.model_dump(mode="json", exclude={"split"}, exclude_none=True)])

    def seed(self, purpose: str) -> int:
        """A seed that every method shares on this split, so that methods meet on equal terms."""
        return int(content_hash([self.splitting.seed, self.split, purpose]), 16) >> 1
