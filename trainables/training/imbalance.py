"""Two answers to rare classes: weights in the loss, and the images drawn for an epoch."""

import numpy as np
import torch

from trainables.recipe import Recipe


def class_weights(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Q weights that sum to one, from the training part's class counts. Exponential: first paper, equation 13."""
    if recipe.class_weights == "balanced":
        weights = (counts > 0) / np.maximum(counts, 1)
    else:
        weights = np.exp(-(recipe.class_weight_constant or 0) * (counts - counts.min()))
    return weights / weights.sum()


def epoch_order(labels: np.ndarray, recipe: Recipe, generator: torch.Generator) -> np.ndarray:
    """Places in `labels`: each once, or as many drawn with replacement so that every class is equally likely."""
    if recipe.sampling == "balanced":
        chances = torch.from_numpy(1 / np.bincount(labels)[labels])
        order = torch.multinomial(chances, len(labels), replacement=True, generator=generator)
    else:
        order = torch.randperm(len(labels), generator=generator)
    # Batch normalisation cannot train on a last batch of one image.
    return order.numpy()[: len(labels) - (len(labels) % recipe.batch_size == 1)]
