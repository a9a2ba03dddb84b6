"""Take out of MLflow the names of patients and images, and the attributes, that releases 0.1.0 and 0.2.0 put there.

Nothing is lost, because names are replaced only if the packed dataset, from which reports then read them, is at hand.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial

from mlflow.entities import Experiment, Run

from analysis.stored import runs
from analysis.stored.external_scores import PREFIX, ExternalRecord
from analysis.stored.outputs import DamagedOutputs, Names, load_outputs
from analysis.stored.plan import FORMAT_VERSION, StoredAttributes, StoredPlan, without_file_names
from analysis.stored.upgrade import with_numbers
from orchestrator.planning.attributes_file import attributes_file
from orchestrator.store.home import Home
from orchestrator.store.namesakes import claim_inputs
from orchestrator.store.packed_datasets import add_to_dataset, find_names
from orchestrator.store.run_files import TRACEBACK_FILE
from orchestrator.store.sweep_artifacts import FILES_WITH_NAMES, INCOMPLETE, save_plan
from orchestrator.tidying.items import Item

# This is the only error in which those releases named images.
IMAGES_IN_AN_ERROR = re.compile(r"(outputs are not finite for [\d,]+ images?) \((?!image \d).*", re.DOTALL)


class StoredNames:
    """Finds the names in one sweep. `say` is told if some have to stay."""

    def __init__(self, home: Home, experiment: Experiment, say: Callable[[str], None]) -> None:
        self._home, self._client, self._experiment, self._say = home, home.client(), experiment, say
        self._find_names = cache(partial(find_names, home))

    def items(self, plan: StoredPlan | None, its_runs: list[Run]) -> list[Item]:
        name, items = self._experiment.name, []
        for run in its_runs:
            key = f"names in {run.info.run_id}"
            if runs.REPORT_TAG in run.data.tags and not FILES_WITH_NAMES.isdisjoint(self._files_of(run)):
                what = f"MLflow's copies of the report of {name} with names (`ordsweep report` stores one without)"
                items.append(Item(what, key, 0, partial(self._empty_report, run)))
            elif (outputs := dict(self._named_outputs(run))) or _errors_with_names(run):
                what = f"names of patients and images in runs of {name} (the runs stay, with numbers)"
                items.append(Item(what, key, 0, partial(self._number_run, run, outputs)))
        if plan and plan.format_version < 3 and all(self._names_of(each.fingerprint) for each in plan.sets):
            what = f"names and attributes in the plan of {name} (the packed dataset keeps them)"
            items.append(Item(what, f"names in {name}", 0, partial(self._move_attributes, plan)))
        if plan and items:  # The packed dataset is about to be the only place with the names.
            items.insert(0, Item("", f"claim of {name}", 0, partial(claim_inputs, self._home, self._experiment, plan)))
        return items

    def _names_of(self, fingerprint: str) -> Names | None:
        if (names := self._find_names(fingerprint)) is None:
            self._say(
                f"Some names stay in MLflow, because this home lacks a packed dataset of {self._experiment.name}. "
                "`ordsweep data` on its sweep file packs that again, and `ordsweep delete` removes the whole sweep."
            )
        return names

    def _files_of(self, run: Run) -> list[str]:
        return list(self._client.files(run.info.artifact_uri))

    def _named_outputs(self, run: Run) -> Iterator[tuple[str, str]]:
        """Yield each of the run's files of outputs whose names can be replaced, with its dataset's fingerprint."""
        if run.data.tags.get(runs.FORMAT_TAG) != "1":
            return
        for file in (file for file in self._files_of(run) if file.endswith("outputs.npz")):
            record = ExternalRecord(file.removeprefix(PREFIX).partition("_")[0])
            fingerprint = record.fingerprint if file == record.outputs_file else run.data.tags["dataset_fingerprint"]
            with suppress(DamagedOutputs):  # `ordsweep run` replaces such a run, and `clean` then deletes it.
                if load_outputs(self._client, run, file).has_names and self._names_of(fingerprint):
                    yield file, fingerprint

    def _number_run(self, run: Run, outputs: dict[str, str]) -> None:
        with self._client.writing(run.info.artifact_uri) as folder:
            for file, fingerprint in outputs.items():
                with_numbers(load_outputs(self._client, run, file), partial(self._names_of, fingerprint)).save(
                    folder / file
                )
        for tag, error in _errors_with_names(run).items():
            if tag == "error" and TRACEBACK_FILE in self._files_of(run):
                self._client.delete_file(run.info.artifact_uri, TRACEBACK_FILE)
            self._client.set_tag(run.info.run_id, tag, IMAGES_IN_AN_ERROR.sub(r"\1", error))

    def _empty_report(self, run: Run) -> None:
        self._client.set_tag(run.info.run_id, runs.REPORT_TAG, INCOMPLETE)
        for file in sorted(self._files_of(run), key=FILES_WITH_NAMES.__contains__):  # Those mark it as unfinished.
            self._client.delete_file(run.info.artifact_uri, file)

    def _move_attributes(self, plan: StoredPlan) -> None:
        """Store the plan again in today's format. Reading it has already dropped the names in its texts."""
        plan = plan.model_copy(deep=True, update={"format_version": FORMAT_VERSION})
        without_file_names(plan.settings)
        for source in (each for each in plan.sets if each.attributes.columns):
            add_to_dataset(self._home, source.fingerprint, file := attributes_file(source.attributes))
            source.attributes_file, source.attributes = file.name, StoredAttributes()
        save_plan(self._home, self._experiment, plan)
        location, earlier = self._experiment.artifact_location, self._experiment.tags[runs.PLAN_TAG]
        if earlier in self._client.files(location):
            self._client.delete_file(location, earlier)


def _errors_with_names(run: Run) -> dict[str, str]:
    return {tag: text for tag, text in run.data.tags.items() if IMAGES_IN_AN_ERROR.search(text)}
