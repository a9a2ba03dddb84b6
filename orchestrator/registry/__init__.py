"""Turn a sweep's best run into a registered model, which takes an image and returns its class.

`choosing` picks the run, and `model_runs` reads it, or the runs of an ensemble.
`model_folder` writes it as an MLflow model, which runs the code in `served_model` and is
described by the text from `card` and `card_results`. The card's figures come from `expected_score`, and `seen_images`
records what the model was trained on. `registering` adds the model to MLflow's registry, and `onnx_model` converts it
to ONNX. The commands that use a model, `predict`, `evaluate` and `export`, are in `orchestrator.commands`.
"""

# These are aliases in the registry. A model's first version becomes the champion, and each later one the challenger.
CHAMPION, CHALLENGER = "champion", "challenger"
