"""Turn a sweep's best run into a registered model, which takes an image and returns its class.

`choosing` picks the run. `model_folder` writes it as an MLflow model, which runs the code in `served_model` and is
described by the text from `card`. `registering` adds that model to MLflow's registry, and `onnx_model` converts it to
ONNX. The commands that use a model, `predict` and `export`, are in `orchestrator.commands`.
"""

# These are aliases in the registry. A model's first version becomes the champion, and each later one the challenger.
CHAMPION, CHALLENGER = "champion", "challenger"
