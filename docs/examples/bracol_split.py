"""Write the split of BRACOL that Esgario, Krohling and Ventura (2020) used.

Run it in the folder that holds `bracol/dataset-full.csv`. It writes `bracol/authors-split.csv`.
"""

import numpy as np
import pandas as pd

leaves = pd.read_csv("bracol/dataset-full.csv")
leaves = leaves[leaves["predominant_stress"] != 5]  # The authors leave these 62 leaves out.
order = np.random.RandomState(150).permutation(len(leaves))  # Only NumPy's legacy generator gives their order.
split = leaves.iloc[order].assign(part=["train"] * 1180 + ["val"] * 253 + ["test"] * 252)
split.sort_values("id").to_csv("bracol/authors-split.csv", columns=["id", "severity", "part"], index=False)
