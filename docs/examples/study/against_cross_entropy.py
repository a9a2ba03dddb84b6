"""Count the methods whose kappa differs from that of cross-entropy, in the report of ordinal-or-not.yaml.

Run: python against_cross_entropy.py REPORT_FOLDER

The report adjusts its p-values for all pairs of methods. This study asks only about the pairs that include
cross-entropy, so this script adjusts for those alone, over the three datasets together.
"""

import sys
from pathlib import Path

import pandas as pd
from statsmodels.stats.multitest import multipletests

pairs = pd.read_csv(Path(sys.argv[1]) / "comparisons.csv").query("metric == 'qwk'")
reversed_pairs = pairs.assign(a=pairs.b, b=pairs.a, difference=-pairs.difference, low=-pairs.high, high=-pairs.low)
pairs = pd.concat([pairs, reversed_pairs])

for baseline in ("nominal", "nominal_mean"):
    leads = pairs[pairs.b == baseline].sort_values(["dataset", "difference"], ascending=[True, False])
    leads["p_holm"] = multipletests(leads.p, method="holm")[1]
    leads["better"] = (leads.p_holm < 0.05) & (leads.difference > 0)
    leads["worse"] = (leads.p_holm < 0.05) & (leads.difference < 0)
    print(f"\nEach method's kappa minus that of {baseline}:")
    print(leads[["dataset", "a", "difference", "low", "high", "p", "p_holm"]].round(4).to_string(index=False))
    print(leads.groupby("dataset")[["better", "worse"]].sum().to_string())
