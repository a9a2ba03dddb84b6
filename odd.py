
import os
import numpy as np, torch, ordsweep
from torch import nn
from torch.utils.checkpoint import checkpoint

def smooth():
    '''With ReLU or max pooling, a rounding error can flip a gradient, and so grow a hundredfold.'''
    blocks = [[nn.Conv2d(n, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.GELU()] for n in (3, 8)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten())

class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = smooth(), smooth()
    def forward(self, pixels):
        return self.left(pixels.sin()) * self.right(pixels.cos())

class Odd(nn.Module):
    '''It has an unused parameter, a layer that is recomputed going backward, and one without running statistics.'''
    def __init__(self):
        super().__init__()
        self.unused, self.first = nn.Linear(2, 2), nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Tanh())
        self.last = nn.BatchNorm1d(6, affine=False, track_running_stats=False)
    def forward(self, pixels):
        return self.last(checkpoint(self.first, pixels, use_reentrant=False).mean(dim=(2, 3)))

class Remembering(nn.Module):
    '''It draws dropout, and fills a buffer from the images that it sees.'''
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Conv2d(3, 6, 3), nn.Dropout()
        self.register_buffer("level", torch.zeros(()))
    def forward(self, pixels):
        if self.training:
            self.level.lerp_(pixels.mean(), 0.5)
        return self.dropout(self.layer(pixels - self.level).mean(dim=(2, 3)))

class Restless(ordsweep.Head):
    '''It holds state, draws random numbers, normalises over the batch, and mixes its images.'''
    def __init__(self, backbone, n_classes):
        super().__init__()
        self.norm, self.block = nn.BatchNorm1d(backbone.features), backbone.block(n_classes)
        self.register_buffer("centre", torch.zeros(backbone.features))
    def forward(self, features):
        if self.training:
            self.centre.lerp_(features.detach().mean(dim=0), 0.5)
            features = nn.functional.dropout(features + 0.1 * features.roll(1, 0))
        return self.block(self.norm(features) - self.centre).log_softmax(dim=1)

def noisy(outputs, labels, weights):
    return -(weights * torch.rand(len(labels))) @ outputs.gather(1, labels[:, None])[:, 0]

def fails_on_rank_1(outputs, labels, weights):
    is_lost = not outputs.requires_grad and torch.distributed.get_rank() == 1
    return noisy(outputs, labels, weights) * (np.nan if is_lost else 1)

BACKBONES = {
    "smooth": ordsweep.Backbone(trunk=smooth, features=8),
    "branches": ordsweep.Backbone(trunk=Branches, features=8),
    "odd": ordsweep.Backbone(trunk=Odd, features=6),
    "remembering": ordsweep.Backbone(trunk=Remembering, features=6),
}
METHODS = {
    "restless": ordsweep.Method(head=Restless, loss=noisy),
    "fails_on_rank_1": ordsweep.Method(loss=fails_on_rank_1),
}
METRICS = {"luck": ordsweep.Metric("luck", lambda graded: os.urandom(1)[0])}
