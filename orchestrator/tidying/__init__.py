"""Measure what a home holds, and delete what is no longer wanted.

`sweep_files` lists one sweep's runs and files, and `cached_files` the files that sweeps share. Both describe what could
go as the items of `items`, which shows them, asks, and only then deletes.
"""
