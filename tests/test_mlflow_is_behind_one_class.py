"""Only `RunStore` calls an MLflow store, so that every call waits out an outage and is safe to repeat."""

import ast

from orchestrator.source_files import source_files

MODULES = {name: ast.parse(path.read_bytes()) for name, path in source_files().items() if name.endswith(".py")}
# Any file may name MLflow's records. These files may import more. Those of models only read and write a folder.
ALLOWED = {
    "analysis/stored/run_store.py": {
        "mlflow.MlflowClient",
        "mlflow.store.artifact.artifact_repository_registry.get_artifact_repository",
    },
    "orchestrator/store/database.py": {"mlflow.db.commands"},
    "orchestrator/models/served_model.py": {
        "mlflow.exceptions.MlflowException",
        "mlflow.models.set_model",
        "mlflow.pyfunc.PythonModel",
        "mlflow.pyfunc.PythonModelContext",
    },
    "orchestrator/models/model_folder.py": {
        "mlflow.models.Model",
        "mlflow.models.ModelSignature",
        "mlflow.pyfunc.save_model",
        "mlflow.types.schema.AnyType",
        "mlflow.types.schema.ColSpec",
        "mlflow.types.schema.Schema",
    },
}


def imported_from_mlflow(module):
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.partition(".")[0] == "mlflow" and ("._" in path or not path.startswith("mlflow.entities.")):
                    yield path


def test_nothing_else_of_mlflow_is_imported():
    found = {name: set(imported_from_mlflow(module)) for name, module in MODULES.items()}
    assert {name: paths for name, paths in found.items() if paths} == ALLOWED


def test_nothing_reaches_past_the_class():
    def reaches_past(node):
        is_inner = isinstance(node, ast.Attribute) and node.attr in ("_client", "_artifacts", "_tracking_client")
        return is_inner and ast.unparse(node.value) != "self"

    assert [name for name, module in MODULES.items() if any(map(reaches_past, ast.walk(module)))] == []
