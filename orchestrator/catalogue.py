"""Everything that a sweep file can name."""

from analysis.decisions import RULES
from analysis.metrics import METRICS
from orchestrator.bundled import bundled_sweeps, summary
from trainables.backbones import BACKBONES
from trainables.data.formats import FORMATS
from trainables.methods import METHODS


def catalogue() -> dict[str, dict[str, str]]:
    return {
        "Methods": {name: method.description for name, method in METHODS.items()},
        "Architectures": {name: backbone.description for name, backbone in BACKBONES.items()},
        "Decision rules": {name: (rule.__doc__ or "").partition("\n")[0] for name, rule in RULES.items()},
        "Metrics": {
            name: metric.title + (" (lower is better)" if metric.lower_is_better else "")
            for name, metric in METRICS.items()
        },
        "Dataset formats": {name: source.description for name, source in FORMATS.items()},
        "Bundled sweeps": {name: summary(path) for name, path in bundled_sweeps().items()},
    }
