import pytest

from analysis.wording import markdown
from orchestrator.models.card import licence_sections
from tests.support import trial_for


@pytest.mark.parametrize(
    ("architecture", "pretrained", "statement"),
    [
        ("timm/convnextv2_tiny.fcmae_ft_in22k_in1k", True, f"licence is {markdown.text('cc-by-nc-4.0')}."),
        ("resnet18", True, f"licence is {markdown.text('apache-2.0')}."),
        ("vit_h_14", True, "SWAG"),
        ("vgg11", True, "states no licence"),
        ("resnet18", False, "not known"),
    ],
)
def test_the_card_names_the_licence_of_the_starting_weights(architecture, pretrained, statement):
    trial = trial_for(None)
    assert licence_sections(trial) == []
    changes = {"architecture": architecture, "pretrained": pretrained, "weights": "0123"}
    (section,) = licence_sections(trial.model_copy(update=changes))
    assert statement in section
