"""TEMPORARY: forward to `run_files`."""

from orchestrator.store.run_files import describe_failure, record_external

__all__ = ["describe_failure", "record_external"]
