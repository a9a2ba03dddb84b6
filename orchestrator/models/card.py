"""Write the model card, which tells a clinician what a model was trained on, how it was chosen and how well it did."""

from analysis.errors import pluralize
from analysis.scoring.decisions import RULES
from analysis.scoring.predictions import Predictions
from analysis.stored.plan import FROZEN_DECAY, StoredPlan
from analysis.stored.runs import StoredSweep
from analysis.wording import markdown
from orchestrator.models.card_results import CardResults
from orchestrator.models.card_safeguards import safeguard_sections
from orchestrator.models.choosing import Choice
from orchestrator.models.expected_score import own_scores, score_of_choosing
from orchestrator.models.members import ModelRuns
from orchestrator.models.model_folder import ModelDescription
from trainables.trial import Trial
from trainables.weights.published import licence

INTERNAL_SETTINGS = ("deep_colour", "exact_levels")


def card_sections(stored: StoredSweep, choice: Choice, model: ModelRuns, description: ModelDescription) -> list[str]:
    """Return the card's sections as Markdown, most important first, because MLflow may have no room for the last."""
    row, plan, text, trial = choice.trial, stored.plan, markdown.text, model.trials[0]
    dataset, part = plan.datasets[row.dataset], stored.main_part
    scored = model.decided(row, model.scored_file) if model.has_test_part else None
    opening = _opening(stored, choice, model)
    if scored and scored.has_collapsed:
        opening += f" **It gave all its {part} images the same class.**"
    results = CardResults(
        plan,
        choice,
        None if model.is_ensemble else score_of_choosing(stored, choice.winners),
        own_scores(model),
        model.run.data.tags["output_kind"] != "score",
    )
    preparation = {key: value for key, value in description.preprocessing.items() if key not in INTERNAL_SETTINGS}
    counts = ", ".join(f"{text(name)} ({n:,})" for name, n in zip(dataset.classes, dataset.counts, strict=True))
    return [
        opening,
        *results.main_sections(),
        f"### Data\n\nThe dataset has {sum(dataset.counts):,} images, and its fingerprint (a checksum) is "
        f"`{dataset.fingerprint}`. {_describe_splits(plan, row.dataset, trial)}",
        f"The classes in order, with their numbers of images, are {counts}.",
        *safeguard_sections(model, description),
        *licence_sections(trial),
        f"### Technical details\n\n{_describe_training(model)}\n\n"
        f"Preparation of each image: {_format_settings(preparation)}.\n\n"
        f"How the network's outputs become one class: {RULES[row.rule].description}.",
        *([_describe_confusion(scored, model, dataset.classes)] if scored else []),
        *results.other_metrics_sections(),
    ]


def whole_card(sections: list[str]) -> str:
    return "\n\n".join(sections) + "\n"


def _opening(stored: StoredSweep, choice: Choice, model: ModelRuns) -> str:
    row, plan, text = choice.trial, stored.plan, markdown.text
    origin = f"It is the training run `{model.run.info.run_id}` of the study {text(plan.name)}, on split {row.split}."
    if model.is_ensemble:
        origin = (
            f"It is an ensemble, which averages the answers of {len(model.members)} training runs of the study "
            f"{text(plan.name)}, each on its own split."
        )
    opening = (
        f"## {text(row.architecture)} with {text(row.method)}, on {text(row.dataset)}\n\n"
        f"This model puts an image into one of {len(plan.datasets[row.dataset].classes)} ordered classes. {origin} A "
        "split divides the images into three parts: training images to learn from, validation images to choose between "
        f"models, and test images.\n\n{choice.reason}"
    )
    if model.is_ensemble and choice.n_collapsed_in_cell:
        opening += (
            f" The ensemble leaves out {pluralize(choice.n_collapsed_in_cell, 'run')} that gave every validation image "
            "the same class."
        )
    if any(run.info.run_id != stored.runs[member.trial_id].info.run_id for member, run in model.members):
        opening += (
            f" {'A' if model.is_ensemble else 'The chosen'} run's weights had not been kept, so it was trained again. "
            "What is said below of this very model comes from that second training."
        )
    if len(finished := stored.finished()) < len(plan.trials):
        opening += f" Only {len(finished):,} of the study's {len(plan.trials):,} runs had finished by then."
    if row.tuned:
        in_which = f", here on split {row.split}" if model.is_ensemble else ""
        opening += f" These settings were tuned on validation images{in_which}: {text(row.tuned_in_words)}."
    if any(run.data.tags["diverged"] == "true" for _, run in model.members):
        opening += (
            " The training of a member became numerically unstable (it diverged), so its best earlier state is used."
            if model.is_ensemble
            else " Its training became numerically unstable (it diverged), so the model is its best earlier state."
        )
    return opening


def licence_sections(trial: Trial) -> list[str]:
    """A model holds its starting weights, or weights that were made from them, so their licence may bind its users."""
    if not (trial.pretrained or trial.weights):
        return []
    if not trial.pretrained:
        statement = "If the starting weights were not random, this model is built on them. Their licence is not known."
    elif stated := licence(trial.architecture):
        statement = f"This model is built on published weights, whose licence is {markdown.text(stated)}."
    else:
        statement = "This model is built on published weights, for which their library states no licence."
    return [f"### Licence\n\n{statement} Check the terms before you share the model or use it commercially."]


def _describe_training(model: ModelRuns) -> str:
    trial = model.trials[0]
    settings = trial.recipe.model_dump(mode="json", exclude_none=True) | trial.parameters
    settings.setdefault("weight_decay", FROZEN_DECAY)
    settings |= trial.model_dump(
        include={"architecture", "pretrained", "weights", "frozen", "views", "method", "loss", "workers"},
        exclude_defaults=True,
    )
    description = f"Training settings: {_format_settings(settings)}."
    if model.is_ensemble:
        description += f" The members are the runs {', '.join(f'`{run.info.run_id}`' for _, run in model.members)}."
    else:
        description += (
            f" The weights are those after epoch {model.run.data.metrics['best_epoch']:.0f} (an epoch is one pass over "
            "the training images)."
        )
    if trial.frozen:
        description += " Only the last layer was trained. The rest of the network was frozen at its starting weights."
    if trial.frozen and trial.recipe.precision != "float32":
        description += (
            f" The study's results rest on features that were computed in {trial.recipe.precision}. The model computes "
            "them in float32, so its answers can differ slightly from the study's."
        )
    return description


def _describe_confusion(scored: Predictions, model: ModelRuns, classes: list[str]) -> str:
    whose = "ensemble" if model.is_ensemble else "run"
    confusion = scored.confusion
    accuracy, by_guessing = confusion.trace() / confusion.sum(), confusion.sum(axis=1).max() / confusion.sum()
    caution = (
        ""
        if model.is_ensemble or model.has_official_test_part
        else " Because the run was chosen among many, it may show too few of them."
    )
    return (
        f"### This {whose}'s confusion matrix\n\nThe table counts this {whose}'s {model.main_part} images by "
        f"their true class (rows) and the model's answer (columns). It shows which mistakes the model "
        f"makes.{caution} Of these {confusion.sum():,} images it graded {accuracy:.0%} exactly right, where always "
        f"giving the most common class would get {by_guessing:.0%}.\n\n{markdown.confusion_matrix(confusion, classes)}"
    )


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
    if n_taken_out := sum(plan.datasets[name].taken_out_of_training.values()):
        protocol += f" To keep the parts independent, {pluralize(n_taken_out, 'image')} had to be left out of training."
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
