"""The faster ways to train compute the same as the plain ones: CPU rewrites, batches, precision and compiling."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from analysis.scoring.metrics import all_scores
from tests.cases import packed_cases
from tests.support import CHECKOUT, packed, saved_bytes, trial_for
from trainables.methods.builtin import METHODS
from trainables.networks import cpu_rewrites, pipeline
from trainables.training.batches import BatchSource, LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.training.trainer import Trainer

needs_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
small = st.integers(1, 5)


@settings(max_examples=400)
@given(
    size=st.tuples(small, small),
    kernel=st.tuples(small, small),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    groups=st.sampled_from([1, 2, 4]),
    outputs=st.sampled_from([4, 8]),
    bias=st.booleans(),
    n_images=st.integers(1, 4),
)
@example(size=(4, 4), kernel=(3, 3), stride=(2, 2), padding=(1, 1), groups=1, outputs=8, bias=True, n_images=4)
def test_a_rewritten_convolution_has_the_plain_outputs_and_gradients(
    size, kernel, stride, padding, groups, outputs, bias, n_images
):
    assume(all(side + 2 * pad >= taps > pad for side, pad, taps in zip(size, padding, kernel, strict=True)))
    torch.manual_seed(0)
    plain = nn.Conv2d(4, outputs, kernel, stride, padding, groups=groups, bias=bias).double()
    images = torch.randn(n_images, 4, *size, dtype=torch.float64, requires_grad=True)
    expected = plain(images)
    rewritten = cpu_rewrites.SmallMapConvolution(copy.deepcopy(plain), images.shape[2:], expected.shape[2:])
    torch.testing.assert_close(actual := rewritten(images), expected)
    torch.testing.assert_close(rewritten.state_dict(), plain.state_dict())
    upstream = torch.randn_like(expected)
    of_images, of_weight = torch.autograd.grad(actual, [images, rewritten.weight], upstream)
    torch.testing.assert_close(
        (of_images, cpu_rewrites.to_plain_shape(rewritten, rewritten.weight, of_weight)),
        torch.autograd.grad(expected, [images, plain.weight], upstream),
    )


@pytest.mark.parametrize("side", [2, 4])
def test_winograds_rounding_is_near_that_of_a_plain_convolution(side):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(128, 64, 3, padding=1), torch.randn(8, 128, side, side)
    actual = cpu_rewrites.WinogradConvolution(plain, side)(images)
    exact = plain.double()(images.double())
    assert (actual - exact).std() < 1e-5 * exact.std()


class InFloat64(nn.Module):
    """Runs a network in float64, where rounding can neither hide a fault nor be mistaken for one."""

    def __init__(self, network):
        super().__init__()
        self.network = network.double()

    def forward(self, images):
        return self.network.head(self.network.trunk(images.permute(0, 3, 1, 2).double() / 255))


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("resnet18", (28, 28)),
        ("mobilenet_v3_large", (32, 32)),
        ("shufflenet_v2_x2_0", (32, 64)),
        ("beckham_resnet", (20, 33)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("vgg11", (32, 32)),
                ("efficientnet_b0", (32, 32)),
                ("timm/convnext_atto", (32, 64)),
                ("timm/davit_tiny", (32, 32)),
            ]
        ),
    ],
)
def test_a_rewritten_network_agrees_with_the_plain_one_through_optimiser_steps(architecture, size):
    trial = trial_for(None, architecture, "obd", weight_decay=0.01)
    plain, rewritten = Network(trial, 3), Network(trial, 3)
    cpu_rewrites.rewrite_for_cpu(rewritten, size)
    assert any(type(module).__module__ == cpu_rewrites.__name__ for module in rewritten.modules())
    torch.testing.assert_close(rewritten.state_dict(), plain.state_dict(), rtol=0, atol=0)
    images = torch.randint(0, 256, (4, 6, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    outputs, gradients = [], []
    for network, fused in ((plain, False), (rewritten, True)):
        model, seen = InFloat64(network).train(), []
        optimizer = torch.optim.Adam(network.parameter_groups(n_training_images=100), 1e-4, fused=fused)
        torch.manual_seed(0)
        for batch in images:
            optimizer.zero_grad()
            seen.append(model(batch))
            seen[-1].sin().sum().backward()
            optimizer.step()
        outputs.append(seen)
        gradients.append(
            {name: cpu_rewrites.to_plain_shape(network, p, p.grad) for name, p in network.named_parameters()}
        )
    torch.testing.assert_close(outputs[1], outputs[0], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradients[1], gradients[0], rtol=1e-4, atol=1e-4)


def test_stored_weights_and_checkpoints_are_those_of_the_plain_network(small_dataset, monkeypatch):
    trial, saved = trial_for(small_dataset, "resnet18", max_epochs=2, monitor=None, patience=None), []
    rewritten = fit(
        trial, small_dataset, checkpoint_is_due=lambda: True, on_checkpoint=lambda c: saved.append(saved_bytes(c))
    )
    plain = Network.from_safetensors(rewritten.weights)
    with torch.no_grad():
        outputs = plain(torch.from_numpy(small_dataset.images[rewritten.split.test]))
    assert np.allclose(outputs, rewritten.test.outputs, atol=1e-4)
    assert rewritten.parameters == sum(parameter.numel() for parameter in plain.parameters())

    monkeypatch.setattr(cpu_rewrites, "rewrite_for_cpu", lambda *_: None)
    resumed = fit(trial, small_dataset, resume_from=Checkpoint.from_bytes(saved[0]))
    assert np.allclose(resumed.test.outputs, rewritten.test.outputs, atol=0.02)


class OnlyOnMeta(TorchDispatchMode):
    """Fails if an operation gets a tensor, other than a scalar, that is not on the meta device.

    Reading a value back from that device fails anyway. This also catches tensors that torch would silently copy to it.
    """

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), operation
        return operation(*arguments, **(options or {}))


@pytest.fixture
def optimisers_on_meta(monkeypatch):
    for name in ("adam", "sgd"):  # The fused optimisers refuse to run on the meta device.
        monkeypatch.setattr(sys.modules[f"torch.optim.{name}"], "_device_dtype_check_for_fused", lambda *_, **__: None)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_nothing_back_and_makes_nothing_on_the_host(small_dataset, method, optimisers_on_meta):
    entry = {"name": method} | ({"switch_epoch": 1} if "switch_epoch" in METHODS[method].parameters else {})
    trial = trial_for(small_dataset, method=entry, standardize=True, augment={"rotate": 9, "crop": 20, "flip": "both"})
    training = Trainer(trial, small_dataset, LaneDevice("meta"))
    source = BatchSource(small_dataset.images, small_dataset.samples.labels, training.device, resident=True)
    for stage in range(2 if "switch_epoch" in entry else 1):
        training.begin_stage(stage)
        batches = source.batches(np.arange(24), 8)
        # The first step is not checked, because it may build and cache a table of soft labels.
        training.stepper.run([next(batches)], training.batch_loss, torch.Generator())
        with OnlyOnMeta():
            outputs, losses = training.stepper.run(batches, training.batch_loss, torch.Generator())
        assert (len(outputs), losses.shape, losses.is_meta) == (16, (2,), True)


@pytest.mark.parametrize(
    ("name", "pool", "depth"),
    [("tiny", "mean", None), ("tiny", "attention", None), ("tiny", "worst", 4), ("tiny_3d", "max", 4)],
)
def test_a_step_on_cases_of_many_sizes_stays_on_the_device_too(name, pool, depth, optimisers_on_meta):
    cases = [np.zeros(((1 + row % 3) * (depth or 1), 8, 8, 3), np.uint8) for row in range(20)]
    dataset, augment = packed_cases(cases, np.arange(20) % 2, depth), {"shift": 0.1, "contrast": 0.1}
    trial = trial_for(dataset, {"name": name, "pool": pool}, standardize=True, augment=augment)
    (lane := LaneDevice("meta")).budget_bytes = np.inf
    training = Trainer(trial, dataset, lane)
    training.begin_stage(0)
    batches = training.examples.source.batches(np.arange(5), 5)
    with OnlyOnMeta():
        outputs, _ = training.stepper.run(batches, training.batch_loss, torch.Generator())
    assert outputs.shape == (5, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def test_resident_and_streamed_batches_are_the_same(small_dataset, device, monkeypatch):
    monkeypatch.setattr("trainables.training.batches.COPY_BYTES", 7 * small_dataset.images[0].nbytes)
    images, labels, rows = small_dataset.images, small_dataset.samples.labels, np.arange(119, 10, -3)
    for resident in (True, False):
        source = BatchSource(images, labels, torch.device(device), resident)
        actual = [
            torch.cat(part).cpu().numpy()
            for part in zip(*(batch[:2] for batch in source.batches(rows, 8)), strict=True)
        ]
        assert np.array_equal(actual[0], images[rows]) and np.array_equal(actual[1], labels[rows])
    assert np.array_equal(torch.cat(list(source._read_ahead(np.array_split(rows, 5)))).cpu(), images[rows])


def test_datasets_stay_on_the_device_while_they_fit():
    lane_device, labels = LaneDevice(), np.zeros(10, int)
    lane_device.budget_bytes = 250

    def source(name, size):
        return lane_device.batch_source(name, np.zeros((10, size // 10), np.uint8), labels)

    a, b = source("a", 100), source("b", 100)
    assert (source("large", 300).resident_bytes, source("a", 100)) == (0, a)
    source("c", 100)
    assert (source("a", 100) is a, source("b", 100) is b) == (True, False)


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    return packed({"format": "synthetic", "patients": 250, "size": 16}, cache=tmp_path_factory.mktemp("packed"))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_only_the_trunk_trains_in_half_precision(small_dataset, precision):
    trial = trial_for(small_dataset, method="clm", precision=precision)
    assert trial.id != trial_for(small_dataset, method="clm").id
    training, kinds = Trainer(trial, small_dataset, LaneDevice()), set()
    for part in (training.network.trunk[0], training.network.head.block.output):
        part.register_forward_hook(lambda it, _, result: kinds.add((type(it), it.training, result.dtype)))
    training.begin_stage(0)
    training.run_epoch(1)
    assert {kind for kind in kinds if kind[2] != torch.float32} == {(nn.Conv2d, True, getattr(torch, precision))}
    assert training.stepper.scaler.is_enabled() == (precision == "float16")


@pytest.mark.parametrize(
    ("device", "precision", "optimizer", "compiled"),
    [
        ("cpu", "bfloat16", "adam", False),
        pytest.param("cpu", "float16", "sgd", False, marks=pytest.mark.slow),
        *(
            pytest.param("cuda", precision, optimizer, compiled, marks=needs_a_gpu)
            for precision, optimizer in [("float32", "adam"), ("bfloat16", "adam"), ("float16", "sgd")]
            for compiled in (False, True)
        ),
    ],
)
def test_it_learns_in_each_precision(learnable, device, precision, optimizer, compiled):
    # Training runs until it converges. Before that, kappa swings with the processor's rounding, even in float32.
    recipe = {"lr": 0.01, "batch_size": 16, "max_epochs": 30, "schedule": "cosine", "patience": None}
    trial = trial_for(learnable, method="obd", precision=precision, optimizer=optimizer, **recipe)
    outcome = fit(trial, learnable, LaneDevice(device), compile_trunk=compiled)
    assert all_scores(outcome.test.under("nearest_code"))["qwk"] > 0.5
    assert safetensors.torch.load(outcome.weights)["trunk.0.weight"].dtype == torch.float32


@pytest.mark.parametrize("precision", [pytest.param(name, marks=needs_a_gpu) for name in ("float32", "float16")])
def test_steps_never_wait_for_a_real_gpu(small_dataset, precision):
    training = Trainer(
        trial_for(small_dataset, "resnet18", precision=precision),
        small_dataset,
        lane_device := LaneDevice("cuda"),
    )
    training.begin_stage(0)
    training.run_epoch(1)
    batches = lane_device.batch_source(small_dataset.fingerprint, None, None).batches(np.arange(48), 16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, losses = training.stepper.run(batches, training.batch_loss, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


def test_a_lanes_later_trials_reuse_the_compiled_trunk(small_dataset, monkeypatch):
    graphs, compile_ = [], torch.compile

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, mode, **rest: compile_(function, backend=counting, **rest))
    pipeline._compiled_call.cache_clear()
    for method, split in [("nominal", 0), ("obd", 1)]:
        trial = trial_for(small_dataset, method=method, split=split, max_epochs=2, batch_size=16)
        compiled = fit(trial, small_dataset, compile_trunk=True)
        assert np.allclose(compiled.test.outputs, fit(trial, small_dataset).test.outputs, atol=1e-5)
    pipeline._compiled_call.cache_clear()
    assert len(graphs) == 1


@pytest.mark.parametrize(("accumulate", "expected"), [(1, "reduce-overhead"), (2, "default")])
def test_gradients_are_never_accumulated_in_a_cuda_graphs_memory(small_dataset, monkeypatch, accumulate, expected):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode, **_: modes.append(mode) or function)
    monkeypatch.setattr(pipeline, "_compiled_call", pipeline._compiled_call.__wrapped__)
    fit(trial_for(small_dataset, max_epochs=1, accumulate=accumulate), small_dataset, compile_trunk=True)
    assert modes == [expected]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_a_gpu)])
def test_a_compiled_trunk_accumulates_the_gradients_of_an_eager_one(small_dataset, device):
    trial = trial_for(small_dataset, optimizer="sgd", lr=0.01, batch_size=8, accumulate=2, max_epochs=1)
    compiled, eager = (fit(trial, small_dataset, LaneDevice(device), compile_trunk=on) for on in (True, False))
    start = Network(trial, 5).trunk[0].weight.detach()
    change, expected = (safetensors.torch.load(each.weights)["trunk.0.weight"] - start for each in (compiled, eager))
    assert (change - expected).norm() < 0.1 * expected.norm()


@pytest.mark.long
def test_the_speed_benchmark_needs_only_torch_and_its_own_libraries():
    absent = ["pydantic", "safetensors", "pandas", "rich", "ray", "mlflow", "yaml"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import speed"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT / "benchmarks", check=True)
