"""Write the sections of the model card that say how well the model can be expected to do."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from analysis.errors import pluralize
from analysis.scoring.metrics import DEFAULT_METRICS, METRICS
from analysis.stats.estimate import Estimate
from analysis.stored.plan import StoredExternal, StoredPlan
from analysis.studies.parts import TEST_PART
from analysis.wording import markdown
from analysis.wording.numbers import MISSING, format_number, join_with_and
from orchestrator.models.choosing import Choice
from orchestrator.models.expected_score import Scores

MAIN_METRICS = ["qwk", "mae", "ccr"]
HOW_TO_READ = (
    "Kappa measures agreement with the true classes: 1 is perfect and 0 is chance. Errors are counted in classes. "
    "Images from another camera or population may be graded less accurately. `ordsweep evaluate` measures this model "
    "on new labelled images."
)


@dataclass(frozen=True)
class CardResults:
    """A model's scores, with what is needed to say what they mean."""

    plan: StoredPlan
    choice: Choice
    of_choosing: Scores | None  # None for an ensemble, which the study's own splits cannot score
    own: dict[str, Scores]  # the model's own scores by the external set's key, and on an official "test" set
    has_probabilities: bool

    def main_sections(self) -> list[str]:
        """Return the expected performance and the scores on external sets. They are short, so that MLflow has room."""
        sections = [] if self.of_choosing is None else [self._describe_choosing(self.of_choosing)]
        if self.of_choosing is None or TEST_PART in self.own:
            sections.append(self._describe_own())
        if external_sets := self.plan.datasets[self.choice.trial.dataset].external:
            sections.append(
                "### This model on external test sets\n\nThese scores are this very model's, on images from other "
                "sources. Nothing was trained or chosen on these sets."
                + (" The person who picked this run may have seen the scores." if self._is_picked_by_hand else "")
            )
            sections += [self._describe_external(key, external) for key, external in external_sets.items()]
        return sections

    def other_metrics_sections(self) -> list[str]:
        others = [metric for metric in DEFAULT_METRICS if metric not in self._main_metrics]
        tables = [f"In the study, as above:\n\n{self._table(self.of_choosing, others)}"] if self.of_choosing else []
        tables += [f"On {markdown.text(key)}:\n\n{self._table(scores, others)}" for key, scores in self.own.items()]
        explanation = (
            "A class's sensitivity is the share of its images that are graded correctly. Lower is better for the "
            "errors, the ranked probability score and the log loss."
        )
        return ["\n\n".join(["### Other metrics", *tables, explanation])] if tables else []

    @property
    def _main_metrics(self) -> list[str]:
        return list(dict.fromkeys([self.choice.metric, *MAIN_METRICS]))

    @property
    def _is_picked_by_hand(self) -> bool:
        return self.choice.run_filter.run is not None

    def _describe_own(self) -> str:
        if TEST_PART not in self.own:
            cause = (
                "The study had no test images"
                if self.plan.scored_on_validation
                else "Each member has trained on the other members' test images"
            )
            return (
                f"### Expected performance\n\n**The study's own dataset cannot score this ensemble.** {cause}, so any "
                "such score would be too good. Score it on an external test set, or with `ordsweep evaluate`."
            )
        scores, run_filter = self.own[TEST_PART], self.choice.run_filter
        caution = " A person limited the choice of model, and if test results guided them, the scores are too good."
        kind, who = ("ensemble", "No member was") if run_filter.ensemble else ("model", "It was not")
        return (
            f"### This {kind} on the official test set\n\n{self._table(scores, self._main_metrics)}\n\nThese scores "
            f"are this very model's, on {_count(scores['mae'], 'test')}. "
            f"{self._describe_leak() or f'{who} trained or chosen on them.'}"
            f"{caution if run_filter.run or run_filter.architecture or run_filter.method else ''}"
            + (f" {HOW_TO_READ}" if run_filter.ensemble else "")
        )

    def _describe_choosing(self, scores: Scores) -> str:
        # Unlike some other metrics, the mean absolute error is defined for every run.
        whole, part = scores["mae"], "validation" if self.plan.scored_on_validation else "test"
        basis = f"{pluralize(whole.n_splits, 'split')}, with {_count(whole, part)}"
        if self._is_picked_by_hand:
            title = "Results of this architecture and method"
            meaning = (
                f"This is their mean over {basis}. **It is not an estimate for this model.** A person picked the run, "
                "and if they had seen test results, these figures are too good."
            )
        else:
            title = "Expected performance"
            meaning = (
                "These figures score the way in which the model was chosen. Within each split, the best candidate on "
                f"that split's validation images was scored on its {part} images. The table gives the mean over "
                f"{basis}."
            )
        if self.plan.scored_on_validation:
            title = "Results on validation images"
            meaning += (
                " **The study had no test images.** These images also chose the model, so expect worse results on "
                "new ones, perhaps outside the intervals."
            )
        notes = filter(None, [meaning, self._describe_leak(), *self._cautions(whole)])
        return f"### {title}\n\n{self._table(scores, self._main_metrics)}\n\n{' '.join(notes)}\n\n{HOW_TO_READ}"

    def _describe_leak(self) -> str:
        dataset = self.plan.datasets[self.choice.trial.dataset]
        leaks = {"a patient": dataset.group_leak, "a copy": dataset.duplicate_leak}
        if not (found := [f"{100 * share:.3g}% have {what}" for what, share in leaks.items() if share]):
            return ""
        return f"**The scores are too good**: of the scored images, {join_with_and(found)} that training also had."

    def _cautions(self, whole: Estimate) -> list[str]:
        """Return sentences on what the intervals cover, and on anything that limits the figures."""
        if _lacks_patients(whole):
            cautions = [
                "There are no intervals, because these runs were made by release 0.1.0, which did not record each "
                "image's patient, and the packed dataset that does was not found."
            ]
        else:
            cautions = ["The intervals allow for which patients were tested, and for chance in training."]
            if whole.shortfall:
                cautions.append(f"**They may be too narrow**, because {whole.shortfall}.")
        if self.plan.repeats_are_seeds:
            cautions.append(
                "All splits draw on the official training images, so this holds for that training set only."
            )
        if self._is_picked_by_hand:
            return cautions
        run_filter = self.choice.run_filter
        limits = {"architecture": run_filter.architecture, "method": run_filter.method}
        if named := [f"the {factor} {markdown.text(name)}" for factor, name in limits.items() if name]:
            cautions.append(
                f"A person limited the candidates to {join_with_and(named)}. If test results guided them, the figures "
                "are too good."
            )
        n_cells = len({(trial.architecture, trial.method) for trial in self.choice.candidates})
        if n_incomplete := sum(n < n_cells for n in Counter(t.split for t in self.choice.candidates).values()):
            cautions.append(
                f"In {pluralize(n_incomplete, 'split')} some candidates had not finished, so the best of the others "
                "was taken."
            )
        return cautions

    def _describe_external(self, key: str, external: StoredExternal) -> str:
        name = f"**{markdown.text(key)}**"
        if key not in self.own:
            return f"{name} has no score from this model. `ordsweep evaluate` can give one."
        text = f"{name} (fingerprint `{external.fingerprint}`) has {_count(self.own[key]['mae'], 'graded')}."
        if external.shared_images:
            text += f" The study's own dataset has copies of {external.shared_images:,} of its images."
        if external.shared_groups:
            text += f" The study's own dataset also names the patients of {external.shared_groups:,} of its images."
        if external.shared_images or external.shared_groups:
            text += " **The scores may therefore be too good.**"
        return f"{text}\n\n{self._table(self.own[key], self._main_metrics)}"

    def _table(self, scores: Scores, metrics: list[str]) -> str:
        rows = []
        for metric in metrics:
            if metric in scores and (self.has_probabilities or not METRICS[metric].needs_probabilities):
                estimate, title = scores[metric], METRICS[metric].title
                low, high = METRICS[metric].clip(estimate.interval())
                if estimate.n_splits < scores["mae"].n_splits:
                    title += f" (defined in only {pluralize(estimate.n_splits, 'split')})"
                    low = np.nan if estimate.shortfall else low
                interval = f"{format_number(low)} to {format_number(high)}" if np.isfinite(low) else MISSING
                rows.append([title, format_number(estimate.value), interval])
        return markdown.table(["Metric", "Score", "95% interval"], rows)


def _lacks_patients(estimate: Estimate) -> bool:
    return bool(np.isnan(estimate.between_patients)) and estimate.n_patients == estimate.n_images


def _count(estimate: Estimate, kind: str) -> str:
    """Return words such as "300 different test images of 150 patients"."""
    images = pluralize(estimate.n_images, f"different {kind} image" if estimate.n_splits > 1 else f"{kind} image")
    if _lacks_patients(estimate):
        return images
    if estimate.n_patients == estimate.n_images:
        return f"{images}, each counted as one patient"
    return f"{images} of {pluralize(estimate.n_patients, 'patient')}"
