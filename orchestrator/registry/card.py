"""The model card: what the model was trained on, how it was chosen, and how well it did."""

import numpy as np
from mlflow.entities import Run

from analysis.report.numbers import format_number
from analysis.results.runs import StoredSweep
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS, Graded
from analysis.stats.paired import mean_interval
from analysis.tabular import markdown
from orchestrator.registry.choosing import Choice
from trainables.trial import Trial


def card_sections(stored: StoredSweep, choice: Choice, trial: Trial, run: Run, scored: Graded) -> list[str]:
    """Markdown, most important first. `run` holds the weights, and `scored` is its own outputs."""
    row, plan, text = choice.trial, stored.plan, markdown.text
    dataset, part = plan.datasets[row.dataset], "validation" if plan.scored_on_validation else "test"
    opening = (
        f"## {text(row.architecture)} with {text(row.method)}, on {text(row.dataset)}\n\n"
        f"From the sweep {text(plan.name)}, split {row.split}, run `{run.info.run_id}`. {choice.reason}"
    )
    if run.info.run_id != stored.runs[row.trial_id].info.run_id:
        opening += " Its weights had not been kept, so it was trained again; its own figures are of that training."
    if len(finished := stored.finished()) < len(plan.trials):
        opening += f" Only {len(finished):,} of the sweep's {len(plan.trials):,} results were in."
    if row.tuned:
        opening += f" Tuning on validation data chose {text(row.tuned_in_words)}."
    if run.data.tags["diverged"] == "true":
        opening += " Its training diverged, and these are its best weights from before that."
    recipe = trial.recipe.model_dump(mode="json", exclude_none=True) | trial.parameters
    recipe |= trial.model_dump(include={"architecture", "pretrained", "method", "loss"}, exclude_defaults=True)
    return [
        opening,
        f"### Results on the {part} part\n\n{_results(stored, choice, scored)}",
        f"### Data\n\n{_data(stored, row.dataset, trial)}",
        f"### Recipe\n\n{_listed(recipe)}. Weights of epoch {run.data.metrics['best_epoch']:.0f}.\n\n"
        f"Preprocessing: {_listed(dataset.preprocessing)}. Decision rule: {RULES[row.rule].description}.",
        f"### This run's confusion matrix\n\n{markdown.confusion_matrix(scored.confusion, dataset.classes)}",
    ]


def _results(stored: StoredSweep, choice: Choice, scored: Graded) -> str:
    plan, cell = stored.plan, [stored.scores(trial) for trial in choice.cell]
    rows = []
    for name, own in scored.scores().items():
        values = np.array([scores[name] for scores in cell])
        if len(defined := values[np.isfinite(values)]):
            low, high = mean_interval(defined, 0 if plan.repeats_are_seeds else plan.scored_share)
            limits = -1 if name in ("qwk", "spearman") else 0, 1 if METRICS[name].on_unit_scale else np.inf
            low, high = np.clip([low, high], *limits)
            interval = f"{format_number(low)} to {format_number(high)}" if np.isfinite(low) else format_number(low)
            title = METRICS[name].title + (f" ({len(defined)} defined)" if len(defined) < len(values) else "")
            rows.append([title, format_number(defined.mean()), interval, format_number(own)])
    table = markdown.table(["Metric", f"Mean of {len(cell)}", "95% interval", "This run"], rows)
    if plan.repeats_are_seeds:
        note = "The intervals are over seeds on one fixed split, and so say nothing of other images."
    else:
        note = "The intervals allow for the overlap between splits (Nadeau and Bengio 2003)."
    if plan.scored_on_validation:
        note += " The sweep had no test part: these images also chose the epoch and the model, so expect less."
    return f"{table}\n\n{note} Images from another camera or population may be graded worse."


def _data(stored: StoredSweep, name: str, trial: Trial) -> str:
    dataset, splitting = stored.plan.datasets[name], trial.splitting
    counts = ", ".join(f"{markdown.text(c)} ({n:,})" for c, n in zip(dataset.classes, dataset.counts, strict=True))
    protocol = "The source's own parts."
    if not splitting.official:
        protocol = (
            f"Stratified holdouts from seed {splitting.seed}: {splitting.test:.0%} for testing, and "
            f"{splitting.validation:.0%} of the rest for validation."
        )
    if splitting.tuning_part:
        protocol += f" These are shares of what is left after {splitting.tuning_part:.0%} for tuning and training only."
    if dataset.group_leak is None:
        protocol += " Patients are not known, so one's images may be on both sides."
    else:
        protocol += f" {dataset.group_leak:.0%} of test images have their patient or group on the training side."
    return f"{sum(dataset.counts):,} images, fingerprint `{dataset.fingerprint}`. In order: {counts}.\n\n{protocol}"


def _listed(settings: dict[str, object]) -> str:
    return ", ".join(markdown.text(f"{key} {given}") for key, given in settings.items())
