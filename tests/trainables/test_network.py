import numpy as np
import pytest
import torch
import torchvision

from tests.support import trial_for
from trainables.backbones import BACKBONES
from trainables.methods import METHODS
from trainables.network import Network

PAPER_ARCHITECTURES = ["vgg11", "resnet18", "mobilenet_v3_large", "shufflenet_v2_x2_0"]


def network(architecture, method="nominal", device="cpu", **more):
    with torch.device(device):
        return Network(trial_for(None, architecture, method, **more), n_classes=5)


@pytest.mark.parametrize("method", ["nominal", "qwk", "clm", "obd"])
@pytest.mark.parametrize("architecture", PAPER_ARCHITECTURES)
def test_each_of_the_papers_sixteen_pairs_learns_from_a_batch(architecture, method):
    net, loss = network(architecture, method), METHODS[method].loss
    images, labels = torch.randint(0, 256, (5, 32, 32, 3), dtype=torch.uint8), torch.arange(5)

    def loss_now():
        torch.manual_seed(0)  # the same dropout both times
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
        ("resnet18", "clm", 1e-4, 11_179_077 - 4 * 513),  # not the thresholds
        ("mobilenet_v3_large", "nominal", 0, 4_208_437),
        ("shufflenet_v2_x2_0", "nominal", 0, 5_355_241),
    ],
)
def test_l2_follows_the_paper(architecture, method, strength, decayed):
    net = network(architecture, method, "meta")
    with_l2, without = torch.optim.Adam(net.parameter_groups()).param_groups
    assert (with_l2["weight_decay"], without["weight_decay"]) == (strength, 0)
    assert sum(parameter.numel() for parameter in with_l2["params"]) == decayed
    assert len(with_l2["params"]) + len(without["params"]) == len(list(net.parameters()))


@pytest.mark.parametrize("architecture", BACKBONES)
def test_convolutions_start_as_he_prescribes(architecture):
    convolutions = [m for m in BACKBONES[architecture].trunk().modules() if isinstance(m, torch.nn.Conv2d)]
    for weight in (layer.weight for layer in convolutions):
        fan_out = weight.shape[0] * weight[0, 0].numel()
        assert weight.std().item() == pytest.approx((2 / fan_out) ** 0.5, rel=4 / weight.numel() ** 0.5)


@pytest.mark.parametrize("name", BACKBONES)
def test_the_stated_smallest_image_is_the_true_one(name):
    trunk, side = BACKBONES[name].trunk().eval(), BACKBONES[name].smallest_side
    assert trunk(torch.zeros(2, 3, side, side)).shape == (2, BACKBONES[name].features)
    with pytest.raises(RuntimeError):
        trunk(torch.zeros(2, 3, side - 1, side - 1))


def test_the_trunks_start_depends_on_the_split_and_not_on_the_method():
    def start(method, split):
        return next(network("tiny", method, split=split).parameters())

    assert all(torch.equal(start("nominal", 1), start(method, 1)) for method in METHODS)
    assert not torch.equal(start("nominal", 1), start("nominal", 2))
