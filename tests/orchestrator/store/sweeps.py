"""A sweep for tests whose subject is what is stored, and not what the report says."""

from tests.support import graded_well


def quick_sweep(**changes):
    """Its report has one metric, which saves a third of a run's time."""
    return graded_well(**{"report": {"metrics": ["qwk"]}} | changes)
