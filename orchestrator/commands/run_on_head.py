"""`ordsweep cluster job`: what the AWS head node runs for a sweep that was submitted to it."""

from contextlib import suppress

from orchestrator.commands.run import RunSummary, run_plan
from orchestrator.console import say
from orchestrator.store.outages import patiently
from orchestrator.targets.aws.bundle import download_plan
from orchestrator.targets.aws.serving import Head


def run_on_head(key: str) -> RunSummary:
    """Run the plan that `submit` left in S3 under this key, and copy the store to S3 however the run ends."""
    head = Head()
    plan, start = patiently(lambda: download_plan(key, head.cluster.storage), say)
    try:
        summary = run_plan(plan, head.served, "auto", **start)
    except BaseException:
        with suppress(Exception):  # the cause of the failure matters more, and the server copies it again soon
            head.store_copy.save()
        raise
    patiently(head.store_copy.save, say)
    return summary
