"""How often each test claims a difference between two equally good learners. Run: python benchmarks/error_rates.py

Every study draws a fresh dataset with two blocks of features that carry the grade equally well, and takes
overlapping holdouts of it. Each learner is ridge regression on its own block. On new data they are exactly as good as
each other, so every significant difference is an error.
"""

import numpy as np
import pandas as pd
from hardware import hardware
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from analysis.report.comparison import Comparison
from analysis.results.results import Results
from trainables.data.samples import Samples
from trainables.data.splits import Splitter, Splitting

STUDIES, IMAGES, FEATURES, CLASSES, SPLITS, TEST_SHARE = 1000, 500, 8, 5, 30, 0.2
COSTS = np.subtract.outer(np.arange(CLASSES), np.arange(CLASSES)) ** 2


def kappa(labels: np.ndarray, predicted: np.ndarray) -> float:
    """scikit-learn's takes a millisecond, most of this benchmark's time; `main` checks that they agree."""
    return 1 - COSTS[labels, predicted].mean() / COSTS[labels[:, None], predicted].mean()


def one_study(random: np.random.Generator) -> Comparison:
    labels = random.choice(CLASSES, IMAGES, p=[0.35, 0.25, 0.2, 0.12, 0.08])
    blocks = {name: 0.3 * labels[:, None] + random.normal(size=(IMAGES, FEATURES)) for name in ("left", "right")}
    splitter = Splitter(Samples([str(n) for n in range(IMAGES)], labels, CLASSES), Splitting(test=TEST_SHARE))
    rows = []
    for number in range(SPLITS):
        split = splitter.split(number)
        for name, features in blocks.items():
            x = np.column_stack([features, np.ones(IMAGES)])
            train = x[split.train]
            weights = np.linalg.solve(train.T @ train + np.eye(FEATURES + 1), train.T @ labels[split.train])
            predicted = np.rint(x[split.test] @ weights).clip(0, CLASSES - 1).astype(int)
            rows.append((name, number, kappa(labels[split.test], predicted)))
    runs = pd.DataFrame(rows, columns=["method", "split", "qwk"])
    return Comparison(Results("study", runs, "method", [], "split", ["qwk"], set(), test_share=TEST_SHARE), "qwk")


def main() -> None:
    random = np.random.default_rng(0)
    example = random.integers(0, CLASSES, (2, 100))
    assert np.isclose(kappa(*example), cohen_kappa_score(*example, weights="quadratic"))
    p_values = []
    for _ in range(STUDIES):
        study = one_study(random)
        by_method = study.results.runs.pivot(index="split", columns="method", values="qwk")
        p_values.append(
            {
                "Tukey": study.tukey.pairs.p[0],
                "permutation": study.permutation.pairs.p[0],
                "plain paired t (not in the report)": stats.ttest_rel(by_method.left, by_method.right).pvalue,
                "corrected paired t": study.paired[""].p_holm[0],
            }
        )
    print(f"{hardware()}\n{STUDIES} studies of {IMAGES} images and {SPLITS} holdouts; errors at 0.05:")
    for test, errors in (pd.DataFrame(p_values) < 0.05).sum().items():
        interval = stats.binomtest(errors, STUDIES).proportion_ci()
        print(f"  {test}: {errors / STUDIES:.1%} (95% interval {interval.low:.1%} to {interval.high:.1%})")


if __name__ == "__main__":
    main()
