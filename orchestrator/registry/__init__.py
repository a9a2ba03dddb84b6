"""From a sweep to a model that takes a photograph and returns a grade.

`choosing` picks a run, `model_folder` packs it around `served_model`, and `registering` makes it a version.
`locating` finds it again for `predicting` and `exporting`.
"""

CHAMPION, CHALLENGER = "champion", "challenger"
