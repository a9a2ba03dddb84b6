"""Write the model card, which tells a clinician what a model was trained on, how it was chosen and how well it did."""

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
    """Return the card's sections as Markdown, most important first, because MLflow may have no room for the last ones.

    `run` is the run that holds the model's weights. `scored` holds that run's outputs on the test part, or on the
    validation part if the sweep has no test part.
    """
    row, plan, text = choice.trial, stored.plan, markdown.text
    dataset, part = plan.datasets[row.dataset], "validation" if plan.scored_on_validation else "test"
    opening = (
        f"## {text(row.architecture)} with {text(row.method)}, on {text(row.dataset)}\n\n"
        f"This model puts an image into one of {len(dataset.classes)} ordered classes. It is the training run "
        f"`{run.info.run_id}` of the study {text(plan.name)}, on split {row.split}. A split divides the images into "
        "three parts: training images to learn from, validation images to choose between models, and test images.\n\n"
        f"{choice.reason}"
    )
    if run.info.run_id != stored.runs[row.trial_id].info.run_id:
        opening += (
            " The chosen run's weights had not been kept, so it was trained again. "
            "The results given below for this run come from that second training."
        )
    if len(finished := stored.finished()) < len(plan.trials):
        opening += f" Only {len(finished):,} of the study's {len(plan.trials):,} runs had finished by then."
    if row.tuned:
        opening += f" These settings were tuned on validation images: {text(row.tuned_in_words)}."
    if run.data.tags["diverged"] == "true":
        opening += " Its training became numerically unstable (it diverged), so the model is its best earlier state."
    recipe = trial.recipe.model_dump(mode="json", exclude_none=True) | trial.parameters
    recipe |= trial.model_dump(include={"architecture", "pretrained", "method", "loss"}, exclude_defaults=True)
    return [
        opening,
        f"### Results on the {part} part\n\n{_describe_results(stored, choice, scored)}",
        f"### Data\n\n{_describe_data(stored, row.dataset, trial)}",
        f"### Technical details\n\nTraining settings: {_format_settings(recipe)}. The weights are those after epoch "
        f"{run.data.metrics['best_epoch']:.0f} (an epoch is one pass over the training images).\n\n"
        f"Preparation of each image: {_format_settings(dataset.preprocessing)}.\n\n"
        f"How the network's outputs become one class: {RULES[row.rule].description}.",
        f"### This run's confusion matrix\n\nThe table counts the {part} images by their true class (rows) and the "
        f"model's answer (columns).\n\n{markdown.confusion_matrix(scored.confusion, dataset.classes)}",
    ]


def _describe_results(stored: StoredSweep, choice: Choice, scored: Graded) -> str:
    """Return a table of each metric's mean over the chosen cell and its value for this run, followed by notes."""
    plan, cell_scores = stored.plan, [stored.scores(trial) for trial in choice.cell]
    rows = []
    for name, this_run in scored.scores().items():
        values = np.array([scores[name] for scores in cell_scores])
        if len(defined := values[np.isfinite(values)]):
            low, high = mean_interval(defined, 0 if plan.repeats_are_seeds else plan.scored_share)
            limits = -1 if name in ("qwk", "spearman") else 0, 1 if METRICS[name].on_unit_scale else np.inf
            low, high = np.clip([low, high], *limits)
            interval = f"{format_number(low)} to {format_number(high)}" if np.isfinite(low) else format_number(low)
            title = METRICS[name].title + (
                f" (defined for {len(defined)} of the runs)" if len(defined) < len(values) else ""
            )
            rows.append([title, format_number(defined.mean()), interval, format_number(this_run)])
    table = markdown.table(["Metric", f"Mean of {len(cell_scores)}", "95% interval", "This run"], rows)
    if plan.repeats_are_seeds:
        note = "Every run used the same images, so the intervals reflect only chance in training, not new images."
    else:
        note = "The intervals are widened because the splits share images (Nadeau and Bengio 2003)."
    if plan.scored_on_validation:
        note += (
            " The study had no test images. These images were also used to choose the model, "
            "so expect worse results on new ones."
        )
    return (
        f'{table}\n\n"This run" is this model. The mean and its confidence interval cover all runs of the same '
        f"architecture and method. {note}\n\n"
        "Kappa measures agreement with the true classes: 1 is perfect and 0 is chance. A class's sensitivity is the "
        "share of its images that are graded correctly. Lower is better for the errors, the ranked probability score "
        "and the log loss.\n\n"
        "Images from another camera or population may be graded less accurately."
    )


def _describe_data(stored: StoredSweep, name: str, trial: Trial) -> str:
    """Describe the dataset called `name`, and how it was split."""
    dataset, splitting = stored.plan.datasets[name], trial.splitting
    counts = ", ".join(f"{markdown.text(c)} ({n:,})" for c, n in zip(dataset.classes, dataset.counts, strict=True))
    protocol = "The images were divided into parts as the dataset's authors published them."
    if not splitting.official:
        protocol = (
            f"Each split was drawn at random (seed {splitting.seed}), keeping the classes' proportions: "
            f"{splitting.test:.0%} for testing, and {splitting.validation:.0%} of the rest for validation."
        )
    if splitting.tuning_part:
        protocol += f" Before that, {splitting.tuning_part:.0%} of the images were set aside for tuning and training."
    if dataset.group_leak is None:
        protocol += " The data do not identify patients, so a patient may have both training and test images."
    else:
        protocol += (
            f" {dataset.group_leak:.0%} of the images scored above come from a patient (or other group) "
            "also seen during training."
        )
    return (
        f"The dataset has {sum(dataset.counts):,} images, and its fingerprint (a checksum) is `{dataset.fingerprint}`. "
        f"The classes in order, with their numbers of images, are {counts}.\n\n{protocol}"
    )


def _format_settings(settings: dict[str, object]) -> str:
    return ", ".join(markdown.text(f"{key} {value}") for key, value in settings.items())
