import torch

import ordsweep


def distance_penalty(log_probabilities, labels, weights, *, strength: float = 0.5):
    """Cross-entropy, plus the expected distance from the true class."""
    distances = (torch.arange(log_probabilities.shape[1], device=labels.device) - labels[:, None]).abs()
    cross_entropy = -log_probabilities.gather(1, labels[:, None])[:, 0]
    return weights @ (cross_entropy + strength * (log_probabilities.exp() * distances).sum(dim=1))


METHODS = {"distance_penalty": ordsweep.Method(loss=distance_penalty)}
