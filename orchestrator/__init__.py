"""What to run, where, and the record of it. The only package that imports Ray."""

import analysis  # noqa: F401  (switches off MLflow's calls to outside hosts before any module here imports it)
