"""TEMPORARY: forward to `RunStore`."""

from analysis.results.run_store import RunStore

unless_deleted = RunStore.unless_deleted
