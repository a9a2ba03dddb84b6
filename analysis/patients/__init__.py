"""Intervals and tests whose unit of evidence is the patient. They need each run's answer for every image."""
