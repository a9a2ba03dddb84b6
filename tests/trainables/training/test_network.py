import itertools

import numpy as np
import pytest
import torch
import torchvision
from scipy import stats

from tests.support import trial_for
from trainables.methods.builtin import METHODS
from trainables.networks.backbones import BACKBONES
from trainables.training.network import Network

# These are the architectures of Barbero-Gómez et al. (2022).
PAPER_ARCHITECTURES = ["vgg11", "resnet18", "mobilenet_v3_large", "shufflenet_v2_x2_0"]


def network(architecture, method="nominal", device="cpu", **more):
    trial = trial_for(None, architecture, method, **more)
    with torch.device(device):
        return Network(trial, n_classes=5)


@pytest.mark.parametrize("method", ["nominal", "qwk", "clm", "obd"])
@pytest.mark.parametrize("architecture", [pytest.param("vgg11", marks=pytest.mark.long), *PAPER_ARCHITECTURES[1:]])
def test_each_of_the_sixteen_pairs_of_barbero_gomez_2022_learns_from_a_batch(architecture, method):
    net, loss = network(architecture, method), METHODS[method].build_losses({})[0]
    images, labels = torch.randint(0, 256, (5, 32, 32, 3), dtype=torch.uint8), torch.arange(5)

    def loss_now():
        torch.manual_seed(0)  # Both calls must draw the same dropout.
        outputs = net(images)
        assert outputs.shape == (5, {"distribution": 5, "exceedance": 4}[net.head.kind])
        return loss(outputs, labels, torch.ones(5))

    before = loss_now()
    before.backward()
    gradients = [parameter.grad for parameter in net.parameters()]
    length = torch.stack([gradient.norm() for gradient in gradients]).norm().item()
    assert 0 < length < np.inf
    assert gradients[0].any(), "the gradient reaches the first convolution"
    torch.optim.SGD(net.parameters(), lr=1e-4 / length).step()
    with torch.no_grad():
        assert loss_now() < before


@pytest.mark.parametrize(
    ("architecture", "method", "count"),
    [
        ("vgg11", "nominal", 128_786_821),
        ("vgg11", "obd", 116_187_524),
        ("resnet18", "nominal", 11_179_077),
        ("mobilenet_v3_large", "nominal", 4_208_437),
        ("mobilenet_v3_large", "obd", 4_203_316),
        ("shufflenet_v2_x2_0", "nominal", 5_355_241),
    ],
)
def test_parameter_counts(architecture, method, count):
    assert sum(parameter.numel() for parameter in network(architecture, method, "meta").parameters()) == count


@pytest.mark.parametrize("architecture", PAPER_ARCHITECTURES)
def test_the_nominal_network_is_torchvisions(architecture):
    ours = network(architecture).eval()
    with torch.device("meta"):
        theirs = torchvision.models.get_model(architecture, num_classes=5).eval()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)), assign=True)
    images = torch.randint(0, 256, (2, 40, 40, 3), dtype=torch.uint8)
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images.permute(0, 3, 1, 2) / 255).log_softmax(1))


@pytest.mark.parametrize(
    ("architecture", "method", "strength", "decayed"),
    [
        ("vgg11", "nominal", 5e-4, 25089 * 4096 + 4097 * 4096),
        ("vgg11", "obd", 5e-4, 4 * (25089 * 1024 + 1025 * 1024)),
        ("resnet18", "nominal", 1e-4, 11_179_077),
        ("resnet18", "clm", 1e-4, 11_179_077 - 4 * 513),  # The thresholds have no weight decay.
        ("mobilenet_v3_large", "nominal", 0, 4_208_437),
        ("shufflenet_v2_x2_0", "nominal", 0, 5_355_241),
    ],
)
def test_weight_decay_follows_barbero_gomez_2022(architecture, method, strength, decayed):
    net = network(architecture, method, "meta")
    with_l2, without = torch.optim.Adam(net.parameter_groups(n_training_images=100)).param_groups
    assert (with_l2["weight_decay"], without["weight_decay"]) == (strength, 0)
    assert sum(parameter.numel() for parameter in with_l2["params"]) == decayed
    assert len(with_l2["params"]) + len(without["params"]) == len(list(net.parameters()))


@pytest.mark.parametrize("architecture", BACKBONES)
def test_convolutions_start_as_he_prescribes(architecture):
    convolutions = [
        m for m in BACKBONES[architecture].trunk().modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Conv3d)
    ]
    for weight in (layer.weight for layer in convolutions):
        fan_out = weight.shape[0] * weight[0, 0].numel()
        assert weight.std().item() == pytest.approx((2 / fan_out) ** 0.5, rel=4 / weight.numel() ** 0.5)


@pytest.mark.parametrize("name", BACKBONES)
def test_the_stated_smallest_image_is_the_true_one(name):
    trunk, side = BACKBONES[name].trunk().eval(), BACKBONES[name].smallest_side
    size = [side] * (3 if BACKBONES[name].takes_volumes else 2)
    assert trunk(torch.zeros(2, 3, *size)).shape == (2, BACKBONES[name].features)
    if side > 1:  # An image of no pixels fails in any network, so it would show nothing.
        with pytest.raises(RuntimeError, match="Output size is too small"):
            trunk(torch.zeros(2, 3, side - 1, *size[1:]))


def test_the_trunks_start_depends_on_the_split_and_not_on_the_method():
    def start(method, split):
        return next(network("tiny", method, split=split).parameters())

    assert all(torch.equal(start("nominal", 1), start(method, 1)) for method in METHODS)
    assert not torch.equal(start("nominal", 1), start("nominal", 2))


def test_the_network_of_beckham_and_pal_2016_has_the_expected_size():
    widths = [32, *[32] * 4, *[64] * 6, *[128] * 6, *[256] * 6]
    blocks = sum(9 * inputs * outputs + 2 * outputs for inputs, outputs in itertools.pairwise(widths))
    count = sum(parameter.numel() for parameter in network("beckham_resnet").parameters())
    assert count == (3 * 49 + 1) * 32 + blocks + 257 * 5 == pytest.approx(4.3e6, rel=0.01)


@pytest.mark.parametrize("name", ["alexnet", "efficientnet_b0", "convnext_tiny", "googlenet"])
def test_other_torchvision_classifiers_keep_their_shape(name):
    ours = network(name).eval()
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    theirs = torchvision.models.get_model(name, num_classes=5, **options).eval()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    images = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images.permute(0, 3, 1, 2) / 255).log_softmax(1))


def test_each_image_can_be_standardised_after_its_central_crop():
    net = network("tiny", standardize=True, augment={"crop": 4})
    net.trunk, net.head = torch.nn.Identity(), torch.nn.Identity()
    images = torch.randint(0, 256, (3, 8, 6, 3), dtype=torch.uint8)
    expected = stats.zscore(images[:, 2:6, 1:5].numpy().astype(float), axis=(1, 2)).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(net(images), expected, atol=1e-5)
    assert not net(torch.zeros_like(images)).any()
