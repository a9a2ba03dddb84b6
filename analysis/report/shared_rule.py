"""Say what becomes of a lead when every method's outputs are read by the same decision rule.

The rule alone can move kappa by more than most methods differ, so a comparison under each method's own rule may credit
a method with what its rule did.
"""

from analysis.errors import pluralize
from analysis.report.patients.sentences import describe_difference, tied_for_first, verdicts
from analysis.stats.comparison import Comparison
from analysis.stats.conclusions import Conclusion
from analysis.wording.numbers import format_estimate, join_with_and

UNDER_ONE_RULE = "when all are read by one rule, the rounded mean"


def describe_shared_rule(lead: Comparison, own: Conclusion) -> list[str]:
    """Return the sentences that say whether the first place and the significant leads on one test set survive."""
    if (shared := _counterpart(lead, own)) is None:
        return []
    results, best, first = lead.study, own.scores.index[0], tied_for_first(shared.scores.value)
    ahead, alike = _rivals_beaten(lead, own, best), verdicts(results, lead.metric, shared, best)
    sentences = []
    if best not in first:
        top = shared.scores.iloc[0]
        values = (format_estimate(value, top.low, top.high) for value in (top.value, shared.scores.value[best]))
        sentences.append(
            f"The place of {best} comes from the decision rules: {UNDER_ONE_RULE}, {join_with_and(first)} "
            f"{'comes' if len(first) == 1 else 'come'} first ({' against '.join(values)})."
        )
    if len(lost := alike[alike.index.isin(ahead) & (alike.verdict != "ahead")]):
        sentences.append(
            f"The lead of {best} over {join_with_and(list(lost.index))} depends on the decision rules: "
            f"{UNDER_ONE_RULE}, it is not significantly better {describe_difference(results, shared, lost)}."
        )
    if sentences:
        return sentences
    place = "comes first" if len(first) == 1 else "shares first place"
    return [
        f"The decision rules {results.rules_differ}, and {best} also {place}"
        f"{', and stays significantly ahead where it was,' if ahead else ''} {UNDER_ONE_RULE}."
    ]


def count_under_shared_rule(lead: Comparison, conclusions: list[Conclusion], leader: str) -> list[str]:
    """Return a sentence that counts the datasets on which `leader` wins under the shared rule."""
    if not (shared := list(filter(None, (_counterpart(lead, own) for own in conclusions)))):
        return []
    won = [each for each in shared if tied_for_first(each.scores.value) == [leader]]
    n_clear = sum(len(_rivals_beaten(lead, each, leader)) == len(each.scores) - 1 for each in won)
    return [
        f"The decision rules {lead.study.rules_differ}, and {UNDER_ONE_RULE}, {leader} has the best mean on "
        f"{pluralize(len(won), 'dataset')}, and is significantly better than all the others on {n_clear}."
    ]


def _counterpart(lead: Comparison, own: Conclusion) -> Conclusion | None:
    """Return the conclusion on the same test set under the shared rule, if the rules can affect the lead metric."""
    shared = lead.under_shared_rule
    if shared is None or shared.metric != lead.metric or len(own.scores) < 2:
        return None
    return next(each for each in shared.conclusions if (each.dataset, each.part) == (own.dataset, own.part))


def _rivals_beaten(lead: Comparison, conclusion: Conclusion, level: str) -> list[str]:
    pairs = verdicts(lead.study, lead.metric, conclusion, level)
    return list(pairs.index[pairs.verdict == "ahead"])
