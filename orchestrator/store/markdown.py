"""Moved to `analysis.wording.markdown`."""

from analysis.wording.markdown import confusion_matrix, join_within_limit, table, text

__all__ = ["confusion_matrix", "join_within_limit", "table", "text"]
