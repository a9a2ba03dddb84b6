"""Decide which trials to run, run them on Ray, and record them in MLflow. No other package imports Ray."""

# Importing `analysis` switches off MLflow's calls to outside hosts. That must happen before MLflow is imported.
import analysis  # noqa: F401
