"""Find the model that a user names, whether it is in a folder or in a registry."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from analysis.errors import InputError, abbreviate_list, describe_unknown
from orchestrator.models import CHAMPION
from orchestrator.models.version_name import MODEL_TAG, columns_for, name_download, version_columns
from orchestrator.store.database import describe_version
from orchestrator.store.home import Home, PathLike

if TYPE_CHECKING:  # A folder, or a model in the home, is found without MLflow, which takes seconds to import.
    from mlflow.entities.model_registry import ModelVersion

    from analysis.stored.run_store import RunStore

URI_PATTERN = re.compile(r"(?:models:/)?(?P<name>[^/@]+)(?:@(?P<alias>[^/]+)|/(?P<version>[^/]+))?/?")


@contextmanager
def open_model_folder(uri: PathLike, home: Home, cluster: PathLike | None) -> Iterator[tuple[Path, str]]:
    """Yield a local folder that holds the model, and a name for the model.

    The folder may be a version's own, so it must only be read. If it is a download, it is deleted when the block ends.
    """
    if (folder := Path(uri).expanduser()).joinpath("MLmodel").is_file():
        yield folder.absolute(), folder.resolve().name
        return
    if (folder / "model.onnx").is_file():
        raise InputError(f"{uri} is an ONNX export of an earlier release, which has only the graph. Export it again.")
    if (parts := URI_PATTERN.fullmatch(str(uri))) is None:
        raise InputError(f"{uri} is neither a model's folder nor a URI such as models:/NAME@champion or models:/NAME/3")
    cluster = cluster or cluster_of_model(home, parts["name"])
    if not cluster and (in_home := _in_home(home, **parts.groupdict())):
        yield in_home
        return
    from orchestrator.store.sweep_artifacts import address_of
    from orchestrator.targets.choosing import open_target

    with tempfile.TemporaryDirectory() as scratch:
        with open_target(home, cluster) as target:
            version = find_version(client := target.home.client(), **parts.groupdict())
            downloaded = client.download(address_of(client, version), "", scratch)
        name_download(downloaded, version)
        yield downloaded, f"{version.name}-{version.version}"


def _in_home(home: Home, name: str, alias: str | None, version: str | None) -> tuple[Path, str] | None:
    """Return a version's own folder and its name, if it lies in the home and names itself as the registry does."""
    if not (home.owns_store and home.has_store):
        return None
    if not (found := describe_version(home.database, home.artifacts, name, alias or CHAMPION, version, MODEL_TAG)):
        return None
    number, address, model_hash = found
    folder = Path(unquote(address.removeprefix("file://")))
    is_named = folder.is_absolute() and version_columns(folder) == columns_for(name, number, model_hash)
    return (folder, f"{name}-{number}") if is_named else None


def uri_beside(uri: PathLike, other: str) -> str:
    """Return `other` as a whole URI, if it is only an alias or a version of the model at `uri`.

    A model's name always has a hyphen, so an alias with one needs an @ in front.
    """
    if not re.fullmatch(r"@[\w-]+|\w+", other) or Path(other, "MLmodel").is_file():
        return other
    if Path(uri).expanduser().joinpath("MLmodel").is_file() or not (parts := URI_PATTERN.fullmatch(str(uri))):
        raise InputError(
            f"{other} is no model's folder, and {uri} has no aliases or versions. "
            "Give the whole URI, such as models:/NAME@champion."
        )
    return f"models:/{parts['name']}{_suffix_for(other)}"


def model_and_version(model: str, version_or_alias: str) -> tuple[str, str | None, str | None]:
    """Return the name, the alias and the number that the two arguments of `promote` give."""
    if not (parts := URI_PATTERN.fullmatch(model + _suffix_for(version_or_alias))) or "@" in model:
        raise InputError("give a model's name, and then a version's number or alias, as in: demo-synthetic 2")
    return parts["name"], parts["alias"], parts["version"]


def _suffix_for(version_or_alias: str) -> str:
    is_version = version_or_alias.isdecimal() or version_or_alias == "latest"
    return f"/{version_or_alias}" if is_version else f"@{version_or_alias.removeprefix('@')}"


def cluster_of_model(home: Home, model_name: str) -> Path | None:
    """Return the file of the cluster whose registry has the model, or None if that is the home's own.

    A model is named SWEEP-DATASET, and both names may have hyphens, so the longest name of a sweep that fits decides.
    """
    places: dict[str, Path | None] = dict(home.clusters_with_models())
    if places and home.has_store:
        places = dict.fromkeys(each.name for each in home.client().search_experiments()) | places
    return places.get(max((name for name in places if model_name.startswith(f"{name}-")), key=len, default=""))


def find_version(client: "RunStore", name: str, alias: str | None, version: str | None) -> "ModelVersion":
    """Look up a usable version of a registered model by its number or alias. With neither, return the champion."""
    from orchestrator.store.sweep_artifacts import has_files

    if not has_files(client, found := _look_up(client, name, alias, version)):
        raise InputError(
            f"the files of models:/{found.name}/{found.version} have been deleted from {found.source}. "
            "Run its sweep again, and `ordsweep register` then makes a new version in its place."
        )
    return found


def _look_up(client: "RunStore", name: str, alias: str | None, version: str | None) -> "ModelVersion":
    models = {model.name: model for model in client.search_registered_models()}
    if name not in models:
        raise InputError(
            describe_unknown("model", name, models) + ("" if models else " `ordsweep register NAME` makes one.")
        )
    if version is None:
        if (alias := alias or CHAMPION) not in models[name].aliases:
            raise InputError(f"{name}: {describe_unknown('alias', alias, models[name].aliases)}")
        return client.get_model_version_by_alias(name, alias)
    quoted = f'"{name}"' if "'" in name else f"'{name}'"
    versions = {int(entry.version): entry for entry in client.search_model_versions(f"name = {quoted}")}
    number = max(versions, default=None) if version == "latest" else int(version) if version.isdecimal() else None
    if number is None or number not in versions:
        raise InputError(f"{name} has no version {version}. It has: {abbreviate_list(sorted(versions), 40) or 'none'}.")
    return versions[number]
