"""Write the model card, which tells a clinician what a model was trained on, how it was chosen and how well it did."""

from mlflow.entities import Run

from analysis.results.runs import StoredSweep
from analysis.results.stored_plan import StoredPlan
from analysis.results.sweep_parts import FindGroups
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import Graded
from analysis.tabular import markdown
from orchestrator.registry.card_results import CardResults
from orchestrator.registry.choosing import Choice
from orchestrator.registry.expected_score import external_scores, score_of_choosing
from trainables.trial import Trial


def card_sections(
    stored: StoredSweep, choice: Choice, trial: Trial, run: Run, scored: Graded, find_groups: FindGroups
) -> list[str]:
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
            "What is said below of this very model comes from that second training."
        )
    if len(finished := stored.finished()) < len(plan.trials):
        opening += f" Only {len(finished):,} of the study's {len(plan.trials):,} runs had finished by then."
    if row.tuned:
        opening += f" These settings were tuned on validation images: {text(row.tuned_in_words)}."
    if run.data.tags["diverged"] == "true":
        opening += " Its training became numerically unstable (it diverged), so the model is its best earlier state."
    if scored.has_collapsed:
        opening += f" **It gave all its {part} images the same class.**"
    results = CardResults(
        plan,
        choice,
        score_of_choosing(stored, choice.winners, find_groups),
        external_scores(stored, row, run, find_groups),
        scored.has_probabilities,
    )
    counts = ", ".join(f"{text(name)} ({n:,})" for name, n in zip(dataset.classes, dataset.counts, strict=True))
    recipe = trial.recipe.model_dump(mode="json", exclude_none=True) | trial.parameters
    recipe |= trial.model_dump(include={"architecture", "pretrained", "method", "loss"}, exclude_defaults=True)
    return [
        opening,
        *results.main_sections(),
        f"### Data\n\nThe dataset has {sum(dataset.counts):,} images, and its fingerprint (a checksum) is "
        f"`{dataset.fingerprint}`. {_describe_splits(plan, row.dataset, trial)}",
        f"The classes in order, with their numbers of images, are {counts}.",
        f"### Technical details\n\nTraining settings: {_format_settings(recipe)}. The weights are those after epoch "
        f"{run.data.metrics['best_epoch']:.0f} (an epoch is one pass over the training images).\n\n"
        f"Preparation of each image: {_format_settings(dataset.preprocessing)}.\n\n"
        f"How the network's outputs become one class: {RULES[row.rule].description}.",
        f"### This run's confusion matrix\n\nThe table counts this run's {part} images by their true class (rows) and "
        "the model's answer (columns). It shows which mistakes the model makes. Because the run was chosen among many, "
        f"it may show too few of them.\n\n{markdown.confusion_matrix(scored.confusion, dataset.classes)}",
        results.other_metrics_section(),
    ]


def _describe_splits(plan: StoredPlan, name: str, trial: Trial) -> str:
    """Describe how the dataset called `name` was split, and whether patients were kept apart."""
    splitting, group_leak = trial.splitting, plan.datasets[name].group_leak
    if splitting.folds:
        protocol = _describe_folds(plan, name, trial, splitting.folds)
    elif splitting.official:
        protocol = "The images were divided into parts as the dataset's authors published them."
    else:
        protocol = (
            f"Each split was drawn at random (seed {splitting.seed}), keeping the classes' proportions: "
            f"{splitting.test:.0%} for testing, and {splitting.validation:.0%} of the rest for validation."
        )
    if splitting.tuning_part:
        protocol += f" Before that, {splitting.tuning_part:.0%} of the images were set aside for tuning and training."
    if group_leak is None:
        return f"{protocol} The data do not identify patients, so a patient may have both training and test images."
    return (
        f"{protocol} {group_leak:.0%} of the study's {'validation' if plan.scored_on_validation else 'test'} images "
        "come from a patient (or other group) also seen during training."
    )


def _describe_folds(plan: StoredPlan, name: str, trial: Trial, n_folds: int) -> str:
    splitting = trial.splitting
    n_repeats = max(row.split for row in plan.trials) // n_folds + 1
    folds = f"divided at random (seed {splitting.seed}) into {n_folds} folds that keep the classes' proportions"
    source = plan.settings["datasets"][name]
    if has_own_folds := source.get("fold_column") or source.get("own_folds"):
        folds = f"divided into the dataset's own {n_folds} folds"
    if splitting.official:
        protocol = (
            f"The test images are those that the dataset's authors published as such. The other images were {folds}. "
            "Each fold in turn was the validation part, and the other folds were the training part."
        )
    else:
        protocol = (
            f"The study used cross-validation: the images were {folds}. Each fold in turn was the test part, and "
            f"{splitting.validation:.0%} of the rest was the validation part."
        )
    if n_repeats > 1:
        protocol += f" This was done {n_repeats} times, with {'the same' if has_own_folds else 'new'} folds each time."
    return protocol


def _format_settings(settings: dict[str, object]) -> str:
    return ", ".join(markdown.text(f"{key} {value}") for key, value in settings.items())
