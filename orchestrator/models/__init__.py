"""Turn a sweep's best run into a registered model, which takes an image and returns its class.

`choosing` picks the run, and `model_runs` reads it, or the runs of an ensemble. `packing` makes the model from that:
`safeguards` fits what lets it say when it is unsure, `seen_images` records what it was trained on, and the three `card`
files describe it, with figures from `expected_score`. `model_folder` writes it as an MLflow model, which runs the code
in `served_model`. `registering` adds it to MLflow's registry, and `onnx_model` converts it to ONNX. The commands that
use a model are in `orchestrator.commands`.
"""

# These are aliases in the registry. A model's first version becomes the champion, and each later one the challenger.
CHAMPION, CHALLENGER = "champion", "challenger"
