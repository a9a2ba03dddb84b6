"""Decide which trials to run, run them on Ray, and record them in MLflow. No other package imports Ray."""
