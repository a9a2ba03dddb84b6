"""The description of one trial, and its id. This module avoids torch, so that planning and queueing stay light."""

from typing import Any, Literal, Self

from pydantic import Field

from trainables.data.splits.split import Splitting
from trainables.recipe import Recipe
from trainables.settings import Settings, content_hash

# Increase this when a change to the code makes an existing trial compute something different. Every trial id then
# changes, so results from the old code are not reused.
NUMERICS_VERSION = 1
TIMM_PREFIX = "timm/"
NO_TRUNK = "none"  # the architecture for features that another program computed, and for variables alone

Pool = Literal["mean", "max", "attention", "worst"]


def trial_id(cell_id: str, split: int) -> str:
    return content_hash([cell_id, split])


class Plugin(Settings):
    """A user's Python file. A trial holds the file's text, so the text reaches the workers and is part of the id."""

    source: str
    file_name: str = Field(default="plugin.py", exclude=True)
    path: str | None = Field(default=None, exclude=True)  # It is set only for a debugger, so that no run records it.


class Trial(Settings):
    """Everything that affects the result of training one network.

    All of it is hashed into the trial's id, so it holds no path, display name or request for CPUs or GPUs.
    """

    fingerprint: str  # identifies the packed dataset
    architecture: str
    pretrained: bool = False  # whether the trunk starts from the architecture's published weights
    weights: str | None = None  # a hash of the trunk's starting weights, wherever they come from
    frozen: Literal[True] | None = None  # True if only the head is trained, on stored features
    views: int | None = None  # the number of augmented copies of each image whose features are stored too
    views_by_content: Literal[True] | None = None  # True with `views`, which release 0.2.0 drew by an image's place
    pool: Pool | None = None  # how a case's images are joined; None if each case is a single image
    variables: tuple[str, ...] | None = None  # the names of the columns that the head gets beside the features
    only_variables: Literal[True] | None = None  # True for the baseline, which sees no image and no stored features
    # The hash of each file of columns beside the dataset that the trial learns from, by its use (data/columns.py).
    columns: dict[str, str] | None = None
    method: str
    loss: str | None = None  # a loss that replaces the method's own
    parameters: dict[str, Any] = Field(default_factory=dict)  # the method's parameters, defaults included
    rule: str | None = None  # the decision rule, set only if it affects early stopping
    # True if the AUC of exceedances chooses the epoch. Up to release 0.2.0, that AUC was `auc_codes`.
    auc_of_probabilities: Literal[True] | None = None
    plugins: tuple[Plugin, ...] = ()  # only the plugins that this trial uses
    recipe: Recipe
    workers: int | None = None  # None for one. Each worker draws its own dropout, so their number affects the result.
    splitting: Splitting
    split: int
    tuning: Literal[True] | None = None  # True for a candidate in a search, which has no test part

    @property
    def id(self) -> str:
        return trial_id(self.cell_id, self.split)

    @property
    def cell_id(self) -> str:
        """An id that is shared by all the trials that differ only in their split."""
        # Release 0.1.0 knew timm's weights by their name alone, and its trials keep their ids.
        is_known_by_name = self.pretrained and self.architecture.startswith(TIMM_PREFIX) and not self.frozen
        left_out = {"split", "weights"} if is_known_by_name else {"split"}
        # Unset optional settings are not hashed, so that a later release can add one without changing every id.
        return content_hash([NUMERICS_VERSION, self.model_dump(mode="json", exclude=left_out, exclude_none=True)])

    @property
    def stack_key(self) -> str | None:
        """A key that trials share if they can be trained together, or None for a trial that trains alone."""
        recipe = self.recipe
        has_other_steps = recipe.accumulate or recipe.clip_norm or recipe.weight_averaging or recipe.votes
        if not self.frozen or self.workers or self.pool in ("attention", "worst") or has_other_steps:
            return None
        may_differ = {"split": True, "recipe": {"lr", "weight_decay"}}
        return content_hash(self.model_dump(mode="json", exclude=may_differ, exclude_none=True))  # type: ignore[arg-type]

    def for_tuning(self, epochs: int) -> Self:
        """Return a shortened copy of this trial, to be trained as a candidate in a search.

        The end of the warm-up, the learning rate's steps and the switch to a second loss move earlier in proportion, so
        that even a short round of tuning goes through the whole schedule.
        """
        recipe, parameters = self.recipe, dict(self.parameters)
        if switch := parameters.get("switch_epoch"):
            epochs = max(epochs, 2)  # Each of the two losses needs an epoch.
            parameters["switch_epoch"] = max(1, switch * epochs // recipe.max_epochs)
        steps = recipe.lr_steps and tuple(max(1, step * epochs // recipe.max_epochs) for step in recipe.lr_steps)
        warmup = recipe.warmup_epochs and recipe.warmup_epochs * epochs / recipe.max_epochs
        recipe = recipe.model_copy(update={"max_epochs": epochs, "lr_steps": steps, "warmup_epochs": warmup})
        return self.model_copy(update={"recipe": recipe, "parameters": parameters, "tuning": True})

    def seed(self, purpose: str) -> int:
        """Return the random seed for one purpose, such as initialising the trunk.

        Every method gets the same seeds on a given split, so that methods are compared on equal terms.
        """
        return int(content_hash([self.splitting.seed, self.split, purpose]), 16) >> 1
