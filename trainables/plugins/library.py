"""Everything that a trial can name: what is built in, and what a user's plugin files add."""

import linecache
import re
import sys
import traceback
import types
from collections.abc import Iterable
from functools import cache
from typing import Any

from analysis.errors import InputError, describe_unknown
from analysis.scoring.metrics import METRICS, RUN_COLUMNS, Metric
from trainables.methods.base import Method
from trainables.methods.builtin import METHODS
from trainables.networks import model_zoos
from trainables.networks.backbones import BACKBONES, Backbone
from trainables.settings import content_hash
from trainables.trial import Plugin, Trial

TABLES = {"METHODS": Method, "BACKBONES": Backbone, "METRICS": Metric}


class Library:
    """A plugin adds to a table by holding a dictionary of the table's name. Importing it registers nothing."""

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self.methods, self.backbones, self.metrics = dict(METHODS), dict(BACKBONES), dict(METRICS)
        self.plugins = tuple(plugins)
        self._origins: dict[tuple[str, str], Plugin] = {}
        tables: list[dict[str, Any]] = [self.methods, self.backbones, self.metrics]
        for plugin in self.plugins:
            added = _tables_of(plugin)
            for table_name, table in zip(TABLES, tables, strict=True):
                for name, entry in added[table_name].items():
                    if name in table:
                        raise InputError(f"{plugin.file_name}: the name {name!r} in {table_name} is already taken")
                    if table_name == "METRICS" and (
                        not re.fullmatch(r"[a-z][a-z0-9_]{0,60}", name) or name in RUN_COLUMNS
                    ):
                        raise InputError(
                            f"{plugin.file_name}: a metric cannot be named {name!r}. Use lower-case letters, digits "
                            "and underscores, and no name of another column of runs.csv."
                        )
                    table[name], self._origins[table_name, name] = entry, plugin

    def origin(self, table: str, name: str | None) -> Plugin | None:
        return self._origins.get((table, name or ""))

    def method(self, name: str, loss: str | None = None) -> Method:
        if name not in self.methods:
            raise InputError(describe_unknown("method", name, self.methods))
        return self.methods[name] if loss is None else self.methods[name].with_loss(loss)

    def architecture_name(self, name: str, pretrained: bool) -> str:
        """Checks the name, and gives the one that goes into a trial."""
        if name.startswith(model_zoos.TIMM_PREFIX):
            return model_zoos.timm_name(name, pretrained)
        if name not in self.backbones and name not in model_zoos.torchvision_names():
            raise InputError(
                describe_unknown(
                    "architecture", name, {**self.backbones, **dict.fromkeys(model_zoos.torchvision_names())}
                )
            )
        if pretrained:
            raise InputError("`pretrained` is for timm's architectures, such as timm/resnet18.a1_in1k")
        return name

    def backbone(self, name: str, pretrained: bool = False) -> Backbone:
        if name.startswith(model_zoos.TIMM_PREFIX):
            return model_zoos.timm_backbone(name, pretrained)
        return self.backbones.get(name) or model_zoos.torchvision_backbone(name)


def method_of(trial: Trial) -> Method:
    return Library(trial.plugins).method(trial.method, trial.loss)


def backbone_of(trial: Trial) -> Backbone:
    return Library(trial.plugins).backbone(trial.architecture, trial.pretrained)


def describe_plugin_error(error: BaseException) -> str:
    """The error, with the last line of a plugin that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith("plugin ")]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    return place + (str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


@cache
def _tables_of(plugin: Plugin) -> dict[str, dict[str, Any]]:
    module = types.ModuleType(f"ordsweep_plugin_{content_hash(plugin.source)}")
    shown = f"plugin {plugin.file_name}"
    sys.modules[module.__name__] = module  # dataclasses look their module up
    # So that tracebacks show its lines.
    linecache.cache[shown] = (len(plugin.source), None, plugin.source.splitlines(keepends=True), shown)
    try:
        exec(compile(plugin.source, shown, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(describe_plugin_error(error)) from error
    tables = {name: getattr(module, name, {}) for name in TABLES}
    for name, kind in TABLES.items():
        if not (isinstance(tables[name], dict) and all(isinstance(entry, kind) for entry in tables[name].values())):
            raise InputError(f"{shown}: {name} must be a dictionary from names to ordsweep.{kind.__name__}")
    if not any(tables.values()):
        raise InputError(f"{shown} adds nothing: it needs a dictionary named {' or '.join(TABLES)}")
    return tables
