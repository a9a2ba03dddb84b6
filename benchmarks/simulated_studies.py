"""The made-up patients and fast learners on which error_rates.py tries the report's tests.

Each method sees its own features, which are the grade times a signal plus noise. Methods a and b are equally good
unless they use different learners. Method c is a with a stronger signal, and serves to measure power.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import Predictions
from analysis.stats.evidence import MeasuredPart, measure
from analysis.studies.parts import Part
from trainables.data.samples import Samples

CLASSES, FEATURES, EXTRA_SIGNAL = 5, 8, 0.1
Model = Callable[[np.ndarray, np.ndarray], Predictions]  # It takes features and labels.


@dataclass(frozen=True)
class Population:
    shares: tuple[float, ...] = (0.35, 0.25, 0.2, 0.12, 0.08)
    images_per_patient: tuple[int, int] = (1, 1)  # the fewest and the most

    def draw(self, n_images: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's patient and label. All the images of a patient have the same grade."""
        sizes = random.integers(*self.images_per_patient, n_images, endpoint=True)
        patients = np.repeat(np.arange(n_images), sizes)[:n_images]
        return patients, random.choice(CLASSES, n_images, p=self.shares)[patients]


@dataclass(frozen=True)
class Scenario:
    population: Population = Population()
    signal: float = 0.3
    learners: tuple[str, str] = ("ridge", "ridge")
    penalty_per_image: float = 0
    useless_features: int = 0
    shared_features: int = 0
    seed_noise: float = 0
    collapsing: float = 0  # the chance that a run predicts one class for every image

    @property
    def metrics(self) -> list[str]:
        return ["qwk", "mae", "auc"] if self.learners == ("lda", "lda") else ["qwk", "mae"]

    def features(self, patients: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Return each method's features. The noise in two images of one patient has a correlation of 0.6."""
        shape = 2, len(labels), FEATURES + self.useless_features
        noise = np.sqrt(0.6) * random.normal(size=shape)[:, patients] + np.sqrt(0.4) * random.normal(size=shape)
        noise[1, :, : self.shared_features] = noise[0, :, : self.shared_features]
        grade = np.outer(labels, np.arange(shape[2]) < FEATURES)
        a, b = self.signal * grade + noise
        return {"a": a, "b": b, "c": b + EXTRA_SIGNAL * grade}

    def train(self, method: str, features: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Model:
        """Train a model that has not collapsed. `by_chance_collapsed` decides whether a run uses it."""
        if self.learners[method == "b"] == "lda":
            return lda(features, labels)
        noise = self.seed_noise * random.normal(size=features.shape[1] + 1)
        return ridge(features, labels, 1 + self.penalty_per_image * len(labels), noise)

    def by_chance_collapsed(self, model: Model, random: np.random.Generator) -> Model:
        return collapsed if random.random() < self.collapsing else model

    def expected_scores(self, model: Model, features: np.ndarray, labels: np.ndarray) -> pd.Series:
        """Return the scores of a run on new patients, averaged over whether it collapses or gives this model."""
        scores = pd.Series(scores_of(model(features, labels), self.metrics))
        if self.collapsing:
            scores += self.collapsing * (pd.Series(scores_of(collapsed(features, labels), self.metrics)) - scores)
        return scores


def collapsed(_features: np.ndarray, labels: np.ndarray) -> Predictions:
    return Predictions.given(labels, np.zeros_like(labels), CLASSES)


def ridge(features: np.ndarray, labels: np.ndarray, penalty: float, noise: np.ndarray | None = None) -> Model:
    """Fit rounded ridge regression. `noise` is added to the weights, and five times its last value to the intercept."""
    centre, noise = features.mean(axis=0), np.zeros(features.shape[1] + 1) if noise is None else noise
    centred = features - centre
    weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(len(centre)), centred.T @ labels) + noise[:-1]
    intercept = labels.mean() - centre @ weights + 5 * noise[-1]
    return lambda x, labels: Predictions.given(labels, np.rint(x @ weights + intercept).clip(0, CLASSES - 1), CLASSES)


def lda(features: np.ndarray, labels: np.ndarray) -> Model:
    """Fit linear discriminant analysis, which gives probabilities."""
    members = labels == np.arange(CLASSES)[:, None]
    counts = members.sum(axis=1)
    means = members @ features / np.maximum(counts, 1)[:, None]
    residuals = features - means[labels]
    weights = np.linalg.solve(residuals.T @ residuals / (len(labels) - CLASSES), means.T)
    intercepts = np.log(counts + 1e-9) - (means.T * weights).sum(axis=0) / 2

    def predict(x: np.ndarray, labels: np.ndarray) -> Predictions:
        probabilities = softmax(x @ weights + intercepts, axis=1)
        return Predictions.given(labels, probabilities.argmax(axis=1), CLASSES, probabilities)

    return predict


def as_samples(patients: np.ndarray, labels: np.ndarray) -> Samples:
    return Samples(list(map(str, range(len(labels)))), labels, CLASSES, list(map(str, patients)))


def measured(
    method: str, split: int, rows: np.ndarray, patients: np.ndarray, graded: Predictions, metrics: list[str]
) -> MeasuredPart:
    """Measure one run's answers for the images at `rows`, as the report does."""
    images = replace(graded, ids=rows, patients=patients[rows])
    return measure(Part("study", "", method, split, "test", lambda: images), metrics)


def scores_of(graded: Predictions, metrics: list[str]) -> dict[str, float]:
    return {metric: METRICS[metric].score(graded) for metric in metrics}


_MANY_IMAGES = Scenario(Population(images_per_patient=(2, 5)))
_RARE_GRADES = Scenario(Population((0.73, 0.07, 0.15, 0.03, 0.02), (2, 2)), signal=0.4)
_LDA = ("lda", "lda")
SCENARIOS = {
    "plain": Scenario(),
    "signal 0.12": Scenario(signal=0.12),
    "signal 0.2": Scenario(signal=0.2),
    "signal 0.6": Scenario(signal=0.6),
    "strong penalty": Scenario(penalty_per_image=2),
    "16 useless features": Scenario(useless_features=16),
    "LDA": Scenario(learners=_LDA),
    "ridge against LDA": Scenario(learners=("ridge", "lda")),
    "2 to 5 images each": _MANY_IMAGES,
    "rare grades": _RARE_GRADES,
    "7 features shared": Scenario(shared_features=7),
    "seed noise": Scenario(seed_noise=0.04),
    "only seed noise differs": Scenario(seed_noise=0.04, shared_features=FEATURES),
    "10% collapse": Scenario(collapsing=0.1),
    "LDA, signal 0.12": Scenario(signal=0.12, learners=_LDA),
    "LDA, 2 to 5 images each": replace(_MANY_IMAGES, learners=_LDA),
    "LDA, rare grades": replace(_RARE_GRADES, learners=_LDA),
}
