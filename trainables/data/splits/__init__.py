"""Divide a dataset into training, validation and test parts.

A split depends only on the images' ids, labels, groups and copies, the seed and the split's number. Stored trials are
named by these, so the algorithms are frozen: a correction is a new field of `Splitting`, set only where it is needed.

scikit-learn's splitters are not used because none of them draws holdouts of a chosen size that are both stratified and
grouped, and because their results can change with the order of the rows.
"""
