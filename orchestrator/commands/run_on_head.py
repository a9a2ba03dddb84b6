"""`ordsweep cluster job`: what the AWS head node runs for a sweep that was submitted to it."""

from contextlib import suppress

from analysis.outages import waiting_out_outages
from orchestrator.commands.run import driving
from orchestrator.commands.run_plan import run_plan
from orchestrator.commands.run_summary import RunSummary
from orchestrator.console import say
from orchestrator.lanes.client import locate_ray
from orchestrator.targets.aws.bundle import download_plan
from orchestrator.targets.aws.head_node import HeadNode


def run_on_head(key: str) -> RunSummary:
    """Run the plan that `submit` left in S3 under this key, and copy the store to S3 however the run ends."""
    head = HeadNode()
    with waiting_out_outages(say):
        plan, run_arguments = download_plan(key, head.cluster.storage)
    try:
        with driving(plan.sweep, head.served_home, locate_ray("auto")) as executor:
            summary = run_plan(plan, head.served_home, executor, **run_arguments)
    except BaseException:
        # A failure to save must not hide the original error. The head node's server saves the store again soon.
        with suppress(Exception):
            head.store_copy.save()
        raise
    with waiting_out_outages(say):
        head.store_copy.save()
    return summary
