"""What one trial is, and its id. No torch here, so that planning and queueing stay light."""

from typing import Any, Literal, Self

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
    tuning: Literal[True] | None = None  # a candidate in a search, which has no test part

    @property
    def id(self) -> str:
        return content_hash([self.cell_id, self.split])

    @property
    def cell_id(self) -> str:
        """Shared by the trials that differ only in their split."""
        # Unset optional settings stay out, so that a later release can add one without renaming every trial.
        return content_hash([NUMERICS_VERSION, self.model_dump(mode="json", exclude={"split"}, exclude_none=True)])

    def for_tuning(self, epochs: int) -> Self:
        """In miniature: its schedule and its change of loss shrink with it, so that a short round tries all of it."""
        recipe, parameters = self.recipe, dict(self.parameters)
        if switch := parameters.get("switch_epoch"):
            epochs = max(epochs, 2)
            parameters["switch_epoch"] = max(1, switch * epochs // recipe.max_epochs)
        steps = recipe.lr_steps and tuple(max(1, step * epochs // recipe.max_epochs) for step in recipe.lr_steps)
        recipe = recipe.model_copy(update={"max_epochs": epochs, "lr_steps": steps})
        return self.model_copy(update={"recipe": recipe, "parameters": parameters, "tuning": True})

    def seed(self, purpose: str) -> int:
        """A seed that every method shares on this split, so that methods meet on equal terms."""
        return int(content_hash([self.splitting.seed, self.split, purpose]), 16) >> 1
