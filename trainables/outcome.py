"""What a trained trial hands back. Plain arrays and bytes, so that it can travel between machines."""

from dataclasses import dataclass

from analysis.scoring.predictions import Predictions
from trainables.data.splits import Split


@dataclass(frozen=True)
class Epoch:
    """One point of the curves. Both losses are on the scale of a weighted mean over images."""

    number: int  # from 1
    train_loss: float
    val_loss: float
    val_qwk: float
    val_log_loss: float  # NaN for a head that gives only a score
    stage: int = 1  # which of the method's losses


@dataclass(frozen=True)
class Outcome:
    epochs: list[Epoch]
    best_epoch: int  # whose weights were restored and scored; 0 if the first epoch diverged
    diverged_at: int | None
    split: Split
    validation: Predictions
    test: Predictions | None  # None when the sweep has no test part
    weights: bytes | None  # a safetensors file
    parameters: int
    model_bytes: int
    seconds: float
    environment: dict[str, str]  # library versions, device and threads
