"""Download an architecture's published weights, through timm or torchvision."""

from typing import Any

from trainables.networks.model_zoos import torchvision_names
from trainables.trial import TIMM_PREFIX
from trainables.weights.stored import Normalisation

# These two take timm's weights, which fit torchvision's networks and come from the same hub as timm's own networks.
WEIGHTS_FROM_TIMM = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
IMAGENET_NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# torchvision converts the pixels to the range from -1 to 1 inside these networks, but only if it loads their weights.
NORMALISED_INSIDE = dict.fromkeys(["googlenet", "inception_v3"], ((0.5,) * 3, (0.5,) * 3))
# The default weights of this network are for a larger image than torchvision builds it for.
OTHER_THAN_DEFAULT = {"vit_h_14": "IMAGENET1K_SWAG_LINEAR_V1"}


def download(architecture: str) -> dict[str, Any]:
    """Return the state dict of the published network. The libraries' own caches are used if they have it."""
    name = WEIGHTS_FROM_TIMM.get(architecture, architecture)
    if name.startswith(TIMM_PREFIX):
        import timm

        return timm.create_model(name.removeprefix(TIMM_PREFIX), pretrained=True, num_classes=0).state_dict()
    from torchvision import models

    return models.get_model(name, weights=OTHER_THAN_DEFAULT.get(name, "DEFAULT")).state_dict()


def licence(architecture: str) -> str | None:
    """Return the licence that timm or torchvision states for the published weights, if it states one."""
    name = WEIGHTS_FROM_TIMM.get(architecture, architecture)
    if name.startswith(TIMM_PREFIX):
        import timm

        settings = timm.get_pretrained_cfg(name.removeprefix(TIMM_PREFIX))
        return settings.license if settings else None
    if name not in torchvision_names():
        return None
    from torchvision import models

    return models.get_model_weights(name)[OTHER_THAN_DEFAULT.get(name, "DEFAULT")].meta.get("license")


def usual_normalisation(architecture: str) -> Normalisation:
    """Return the normalisation with which the architecture's published weights were trained, or else ImageNet's."""
    if architecture.startswith(TIMM_PREFIX):
        import timm

        if (settings := timm.get_pretrained_cfg(architecture.removeprefix(TIMM_PREFIX))) is not None:
            return settings.mean, settings.std
    elif architecture in torchvision_names():
        from torchvision import models

        transform = models.get_model_weights(architecture).DEFAULT.transforms()
        return NORMALISED_INSIDE.get(architecture, (transform.mean, transform.std))
    return IMAGENET_NORMALISATION


def is_normalisation_in_doubt(architecture: str) -> bool:
    """Return whether a user's checkpoint could well have been trained with another one than `usual_normalisation`.

    Most training scripts use ImageNet's, and the rest keep that of the published weights from which they started.
    """
    names = [architecture]
    if architecture.startswith(TIMM_PREFIX):
        import timm

        if "." in architecture:  # The user has named the published weights from which the checkpoint comes.
            return False
        names += [TIMM_PREFIX + name for name in timm.list_pretrained(f"{architecture.removeprefix(TIMM_PREFIX)}.*")]
    return any(tuple(map(tuple, usual_normalisation(name))) != IMAGENET_NORMALISATION for name in names)
