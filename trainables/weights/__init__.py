"""The weights from which a trunk starts: published ones, or a user's own checkpoint.

The driver reads them once, and stores them under a hash of their content. Workers only ever load that stored file.
"""
