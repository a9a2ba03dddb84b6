"""Make a model of a sweep's best run, and use a finished model.

Making one: `choosing` picks the run, and `members` reads it, or the runs of an ensemble, and gives their `Study`.
`packing` turns them into a model, with the help of `calibrating`, `seen_images` and `model_folder`. `registering` adds
it to MLflow's registry with its `card` and its `version_name`, and `champion` says whether it may be used by default.

Using one: `model_location` finds it, and `grader` answers, behind `served_model`. `evaluation` gives the `Study` of a
model on new images, which `labelled_sets` reads and `grading` grades. `explanation` finds where the model looked, and
`onnx_model` converts it. Only `earlier_formats` knows how the models of earlier releases differ.
"""

# These are aliases in the registry. A model's first version becomes the champion, and each later one the challenger.
CHAMPION, CHALLENGER = "champion", "challenger"
REPORT_FOLDER = "report"  # among a version's files
