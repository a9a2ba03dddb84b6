"""Everything that a sweep file can name."""

from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS
from orchestrator.sweep.bundled import bundled_sweeps, summary
from trainables.data.formats.builtin import FORMATS
from trainables.methods.base import Method
from trainables.methods.builtin import METHODS
from trainables.methods.losses import LOSSES
from trainables.networks.backbones import BACKBONES


def catalogue() -> dict[str, dict[str, str]]:
    return {
        "Methods": {name: _with_parameters(method) for name, method in METHODS.items()},
        "Architectures": {name: backbone.description for name, backbone in BACKBONES.items()}
        | {
            "resnet50, ...": "any other torchvision classifier, by its name",
            "timm/NAME": "any of timm's, with `pretrained: true` for its weights; needs the extra `timm`",
        },
        "Losses, for a method entry's `loss:`": {name: f"takes {loss.kind} outputs" for name, loss in LOSSES.items()},
        "Decision rules": {name: rule.description for name, rule in RULES.items()},
        "Metrics": {
            name: metric.title + (" (lower is better)" if metric.lower_is_better else "")
            for name, metric in METRICS.items()
        }
        | {f"{name}_from_K": f"{name} for rank K or higher" for name in ("sensitivity", "specificity")},
        "Dataset formats": {name: source.description for name, source in FORMATS.items()},
        "Bundled sweeps": {name: summary(path) for name, path in bundled_sweeps().items()},
    }


def _with_parameters(method: Method) -> str:
    parameters = ", ".join(f"{name}: {each.default or 'unset'}" for name, each in method.parameters.items())
    return f"{method.description} ({parameters})" if parameters else method.description
