"""Readers that list a dataset's images and labels, one for each `format:` of the sweep file."""
