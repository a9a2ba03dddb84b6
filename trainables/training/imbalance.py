"""Two ways to make up for rare classes: weighting the loss, and drawing their images more often."""

import numpy as np
import torch

from trainables.recipe import Recipe


def class_weights(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Return a weight for each class, from the training part's class counts. The weights sum to one.

    Exponential weights are equation 13 of Barbero-Gómez et al. (2022). With `class_weights: none` that equation's
    constant is taken as zero, which makes all the weights equal.
    """
    if recipe.class_weights == "balanced":
        weights = (counts > 0) / np.maximum(counts, 1)
    else:
        weights = np.exp(-(recipe.class_weight_constant or 0) * (counts - counts.min()))
    return weights / weights.sum()


def epoch_order(labels: np.ndarray, recipe: Recipe, generator: torch.Generator) -> np.ndarray:
    """Return the indices into `labels` of the images that one epoch trains on, in order.

    Normally each image occurs once. Balanced sampling draws the same number of images with replacement, so that every
    class is equally likely.
    """
    if recipe.sampling == "balanced":
        chances = torch.from_numpy(1 / np.bincount(labels)[labels])
        order = torch.multinomial(chances, len(labels), replacement=True, generator=generator)
    else:
        order = torch.randperm(len(labels), generator=generator)
    # A last batch of a single image is dropped, because batch normalisation cannot train on it.
    return order.numpy()[:-1] if len(labels) % recipe.batch_size == 1 else order.numpy()
