"""Pooling, and training on cases of several images."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from analysis.scoring.metrics import METRICS
from tests.cases import one_tells_features, one_tells_pictures, packed_cases
from tests.support import FROZEN_TINY, saved_bytes, store_features, trial_for
from trainables.data.preprocessing import Preprocessing
from trainables.features.extraction import Extractor, feature_sets, trunk_size
from trainables.features.feature_set import open_features
from trainables.methods.builtin import METHODS
from trainables.methods.objective import Objective, total
from trainables.networks.pooling import POOLINGS
from trainables.training.batches import Batch, BatchSource, LaneDevice, Thinning
from trainables.training.checkpoint import Checkpoint
from trainables.training.ensemble import Ensemble
from trainables.training.fit import fit, predict_external
from trainables.training.network import FeatureScaler, Network
from trainables.training.replica import Replica
from trainables.training.trainer import Trainer
from trainables.weights.stored import StartingWeights, weights_file
from trainables.world import World

CPU = torch.device("cpu")
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def head_with(pool, method="nominal", seed=0):
    """A network for 6 features, with random values in every weight and in its scaler."""
    trial = trial_for(None, "none", method).model_copy(update={"pool": pool})
    network = Network(trial, 4, n_features=6).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for tensor in network.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator))
    network.neck.scale.abs_()
    return network


def ragged_pictures(unit=1, count=40):
    random = np.random.default_rng(0)
    return [random.integers(0, 256, (unit * size, 8, 8, 3), np.uint8) for size in random.integers(1, 6, count)]


def by_the_formulas(pool, tiles, state):
    """Return the shares and the log-probabilities. Attention is equation 9 of Ilse et al. (2018)."""
    h = (tiles - state["neck.mean"]) * state["neck.scale"]

    def probabilities(row):
        return softmax(state["head.block.output.weight"] @ row + state["head.block.output.bias"])

    if pool == "max":
        return np.bincount(h.argmax(axis=0), minlength=len(h)) / 6, np.log(probabilities(h.max(axis=0)))
    scores = np.zeros(len(h))
    if pool == "attention":
        (v, u), (v_bias, u_bias) = (np.split(state[f"pooling.hidden.{name}"], 2) for name in ("weight", "bias"))
        scores = [state["pooling.score.weight"][0] @ (np.tanh(v @ k + v_bias) * expit(u @ k + u_bias)) for k in h]
    elif pool == "worst":
        scores = [np.exp(state["pooling.log_sharpness"][0]) * probabilities(k) @ [0, 1, 2, 3] for k in h]
    return softmax(scores), np.log(probabilities(softmax(scores) @ h))


@pytest.mark.parametrize("pool", POOLINGS)
def test_each_pooling_follows_its_formula_whatever_the_order_and_the_other_cases(pool):
    random, network = np.random.default_rng(1), head_with(pool)
    state = {name: tensor.double().numpy() for name, tensor in network.state_dict().items()}
    for sizes in [[3, 3, 3], [1, 1], *(random.choice([1, 2, 5, 130], 6).tolist() for _ in range(3))]:
        cases = [torch.from_numpy(random.normal(size=(size, 6))).float() for size in sizes]
        shares, expected = zip(*(by_the_formulas(pool, case.numpy(), state) for case in cases), strict=True)
        orders = [random.permutation(size) for size in sizes]
        shuffled = [case[order] for case, order in zip(cases, orders, strict=True)]
        close(network.grade(torch.cat(shuffled), sizes), expected)
        close(network.grade(shuffled), expected)
        close(network.grade(shuffled[0]), expected[:1])
        close(network.shares(shuffled[0]), shares[0][orders[0]])


@pytest.mark.parametrize("shape", [(1, 1023), (1, 1024), (9, 127), (1, 4096 + 64 + 1)])
def test_attention_on_many_tiles_has_the_values_and_gradients_of_plain_layers(shape):
    network = head_with("attention").double().requires_grad_(True)
    tiles = torch.randn(*shape, 6, generator=torch.Generator().manual_seed(0)).double().requires_grad_(True)
    scaled, pooling = network.neck(tiles), network.pooling
    values, gates = pooling.hidden(scaled).chunk(2, dim=2)
    plain = network.head((pooling.score(values.tanh() * gates.sigmoid()).softmax(dim=1) * scaled).sum(dim=1))
    expected = [plain.detach(), *torch.autograd.grad(plain.sum(), [tiles, *network.parameters()])]

    tiles = tiles.detach().float().requires_grad_(True)
    outputs = network.float().grade(list(tiles))
    found = [outputs.detach(), *torch.autograd.grad(outputs.sum(), [tiles, *network.parameters()])]
    for pair in zip(found, expected, strict=True):
        close(*pair)


@pytest.mark.parametrize("method", ["obd", "regression"])
def test_worst_favours_the_image_that_each_kind_of_head_grades_highest(method):
    network, tiles = head_with("worst", method), torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    alone = network.grade(tiles, [1] * 9)
    grades = alone.sigmoid().sum(dim=1) if method == "obd" else alone
    assert network.shares(tiles).argsort().tolist() == grades.argsort().tolist()


def test_every_method_sends_a_gradient_to_each_pooling_that_learns():
    tiles = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    for method in METHODS:
        trial = trial_for(None, "none", method)
        for pool in ("attention", "worst"):
            network = Network(trial.model_copy(update={"pool": pool}), 4, n_features=6)
            loss = METHODS[method].build_losses(trial.parameters)[-1]
            forward = Replica(network)(Batch(tiles, torch.tensor([0, 3, 2]), [1, 3, 5]), None)
            total(Objective(loss, torch.ones(4)).terms(*forward, summed=True)).backward()
            assert network.head.training
            assert all(0 < each.grad.abs().sum() < np.inf for each in network.pooling.parameters()), (method, pool)


def test_an_ensemble_averages_the_answers_and_shares_of_members_with_their_own_trunks():
    trial = trial_for(None, {"name": "tiny", "pool": "attention"})
    members = [Network(trial.model_copy(update={"split": split}), 4).eval() for split in (0, 1)]
    ensemble, images = Ensemble(members), torch.from_numpy(np.concatenate(ragged_pictures())[:5])
    with torch.no_grad():
        close(ensemble(images).exp(), sum(member(images).exp() for member in members) / 2)
        shares = sum(member.shares(member.features(images)) for member in members) / 2
        close(ensemble.shares(ensemble.features(images)), shares, atol=1e-7)


@pytest.mark.parametrize(
    ("architecture", "make", "recipe"),
    [
        ("none", one_tells_features, {}),
        pytest.param("tiny", one_tells_pictures, {"recipe": "finetune", "augment": None}, marks=pytest.mark.long),
    ],
)
def test_attention_and_worst_find_the_one_image_in_twenty_that_has_the_grade(architecture, make, recipe):
    cases, labels, places = make()
    dataset, kappas = packed_cases(cases, labels), {}
    for pool in ("mean", "attention", "worst"):
        outcome = fit(trial_for(dataset, {"name": architecture, "pool": pool}, **recipe), dataset)
        kappas[pool] = METRICS["qwk"].compute(outcome.test.under("rounded_mean"))
        network, severe = (
            Network.from_safetensors(outcome.weights),
            [row for row in outcome.split.test if labels[row] > 1],
        )
        found = [network.shares(network.features(torch.from_numpy(cases[row]))).argmax().item() for row in severe]
        assert pool == "mean" or np.mean(found == places[severe]) > 0.8
    assert min(kappas["attention"], kappas["worst"]) > kappas["mean"] + 0.25, kappas


def test_attention_finds_the_one_image_among_wide_features_too():
    dataset = packed_cases(*one_tells_features(240, n_features=256, step=4, seed=5)[:2])
    outcome = fit(trial_for(dataset, {"name": "none", "pool": "attention"}), dataset)
    assert METRICS["qwk"].compute(outcome.test.under("rounded_mean")) > 0.85  # It is 0.75 at the head's rate.


def test_features_are_standardised_over_the_training_tiles_with_each_case_counting_the_same():
    random, scaler, sizes = np.random.default_rng(0), FeatureScaler(4), np.array([1, 7, 5000])
    cases = [torch.from_numpy(random.normal(size % 5, [1, 2, 3, 4], (size, 4))).float() for size in [*sizes, 9]]
    scaler.fit_to_images(cases, np.arange(3))
    scaled, weights = scaler(torch.cat(cases[:3])).numpy(), np.repeat(1 / sizes, sizes)
    close(np.average(scaled, axis=0, weights=weights), 0)
    close(np.average(scaled**2, axis=0, weights=weights), 1 / 4)


@pytest.mark.parametrize("pool", POOLINGS)
def test_training_on_features_depends_on_neither_the_order_of_tiles_nor_the_test_part(pool):
    cases, labels, _ = one_tells_features(40, 5, 6)

    def trained(cases):
        dataset = packed_cases(cases, labels)
        return fit(trial_for(dataset, {"name": "none", "pool": pool}, max_epochs=2, lr=0.01, batch_size=8), dataset)

    outcome, changed = trained(cases), cases[:, ::-1].copy()
    changed[outcome.split.test] *= 9
    close(trained(changed).validation.outputs, outcome.validation.outputs)


@pytest.mark.parametrize(
    ("entry", "depth"),
    [
        ({"name": "tiny", "pool": "attention"}, None),
        ({"name": "tiny", "pool": "worst"}, 4),
        ({"name": "tiny_3d", "pool": "max"}, 4),
        (FROZEN_TINY | {"pool": "mean", "views": 1}, None),
        (FROZEN_TINY | {"pool": "worst", "views": 1}, 4),
        (FROZEN_TINY | {"name": "tiny_3d", "pool": "attention"}, 4),
        (FROZEN_TINY | {"name": "tiny_3d", "pool": "max"}, 4),
    ],
    ids=str,
)
def test_saved_and_external_outputs_are_those_of_each_whole_case_alone(entry, depth):
    cases = ragged_pictures(depth or 1)
    dataset = packed_cases(cases, np.arange(len(cases)) % 3, depth)
    # So few images fit in a batch that large cases are thinned in training, and predicted in several chunks.
    trial = trial_for(
        dataset, entry, max_epochs=1, batch_size=3, **({} if "frozen" in entry else {"images_per_case": 1})
    )
    store_features(trial, dataset)
    outcome = fit(trial, dataset)
    network = Network.from_safetensors(outcome.weights)
    if trial.frozen:
        network = network.with_trunk(StartingWeights.load(dataset.find(weights_file(trial.weights))))
    with torch.no_grad():
        expected = torch.cat([network(torch.from_numpy(case)) for case in cases]).numpy()
    close(outcome.test.outputs, expected[outcome.split.test])
    close(predict_external(outcome.weights, dataset, CPU).outputs, expected)


@pytest.mark.parametrize("name", ["tiny", "tiny_3d"])
def test_shards_of_features_keep_volumes_whole(name, monkeypatch):
    monkeypatch.setattr("trainables.features.feature_set.PIXELS_PER_SHARD", 23 * 64)
    monkeypatch.setattr("trainables.features.extraction.PIXELS_PER_BATCH", {"cpu": 9 * 64})
    dataset = packed_cases(ragged_pictures(4, 6), [0, 1] * 3, depth=4)
    trial = trial_for(dataset, FROZEN_TINY | {"name": name, "views": 1})
    store_features(trial, dataset)
    extractor, size = Extractor(dataset.find, CPU), trunk_size(trial, Preprocessing(8, 8, depth=4))
    whole = open_features(dataset.find(feature_sets(trial)[0].file))
    plain, view = (
        [extractor.compute(shard) for shard in each.shards(len(whole), size, 4)] for each in feature_sets(trial)
    )
    assert len(plain) > 1 and np.concatenate(view).shape == whole.shape
    close(np.concatenate(view), open_features(dataset.find(feature_sets(trial)[1].file)))
    close(np.concatenate(plain), whole)
    title = feature_sets(trial)[0].shards(len(whole), size, 4)[0].title
    assert title == f"features of {name} for {'20 slices' if name == 'tiny' else '5 volumes'}"


@pytest.mark.parametrize("seed", range(12))
def test_batches_hold_their_cases_own_images_in_whole_volumes_up_to_the_limit(seed):
    random = np.random.default_rng(seed)
    depth, most, size, n_workers = (int(each) for each in random.integers(1, [4, 9, 5, 4]))
    sizes, rows = depth * random.integers(1, 7, 11), random.integers(11, size=13)
    owners = np.repeat(np.arange(11), sizes)
    source = BatchSource(np.arange(len(owners), dtype=np.uint8), np.arange(11), CPU, seed % 2, sizes, depth)
    whole, thinning = [], Thinning(most, seed)
    shared = [source.batches(rows, size, World(rank, n_workers), thinning) for rank in range(n_workers)]
    for batch, *portions in zip(source.batches(rows, size, thinning=thinning), *shared, strict=True):
        whole += zip(batch.labels.tolist(), batch.images.split(batch.sizes), strict=True)
        parts = [each.images for each in portions]
        assert batch.images.equal(torch.cat(parts)) or all(map(batch.images.equal, parts))
        assert all(len(part) % depth == 0 for part in parts)
    assert [row for row, _ in whole] == rows.tolist()
    for row, images in whole:
        assert set(owners[images.numpy()]) == {row} and len(images.unique()) == len(images)
        assert len(images) == min(sizes[row], max(depth, most - most % depth))
        assert (images.view(-1, depth) % depth == torch.arange(depth)).all()


def test_the_trunk_never_gets_more_than_the_limit_and_sees_other_images_in_each_epoch():
    dataset = packed_cases(np.arange(200, dtype=np.uint8).repeat(48).reshape(10, 20, 4, 4, 3), [0, 1] * 5)
    trainer, seen = Trainer(trial_for(dataset, batch_size=2, images_per_case=3), dataset, LaneDevice()), []
    trainer.network.trunk.register_forward_pre_hook(lambda trunk, inputs: seen.append((trunk.training, inputs[0])))
    trainer.begin_stage(0)
    for number in range(1, 9):
        trainer.run_epoch(number)
    assert max(len(pixels) for _, pixels in seen) == 6
    trained_on = torch.cat([pixels for is_training, pixels in seen if is_training]).unique()
    assert len(trained_on) > 0.55 * 20 * len(trainer.split.train)  # Eight draws of 3 from 20 reach 73% on average.


@pytest.mark.parametrize(
    ("entry", "recipe"),
    [
        ({"name": "tiny", "pool": "attention"}, {"images_per_case": 2, "weight_averaging": 0.9}),
        (FROZEN_TINY | {"pool": "worst", "views": 1}, {}),
    ],
)
def test_a_trial_that_draws_its_cases_images_or_views_resumes_exactly(entry, recipe):
    dataset, saved = packed_cases(ragged_pictures(), np.arange(40) % 3), []
    trial = trial_for(dataset, entry, max_epochs=2, batch_size=8, sampling="balanced", **recipe)
    store_features(trial, dataset)
    whole = fit(trial, dataset, checkpoint_is_due=lambda: True, on_checkpoint=lambda it: saved.append(saved_bytes(it)))
    assert fit(trial, dataset, resume_from=Checkpoint.from_bytes(saved[0])).epochs == whole.epochs


@pytest.mark.parametrize("pool", ["mean", "attention"])
def test_stored_features_are_never_copied_beyond_one_case(pool):
    cases, labels, _ = one_tells_features(24, 200, 400)
    dataset = packed_cases(cases, labels)
    trial = trial_for(dataset, {"name": "none", "pool": pool}, max_epochs=1)
    fit(trial, dataset)  # What is imported on first use is not counted.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        fit(trial, dataset)
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(by_numpy / 3, *(event.cpu_memory_usage for event in profile.events())) < 2 * cases[0].nbytes


def test_a_trial_without_a_pooling_refuses_cases():
    dataset = packed_cases(ragged_pictures(), np.arange(40) % 3)
    with pytest.raises(ValueError, match="needs a pooling"):
        fit(trial_for(dataset).model_copy(update={"pool": None}), dataset)
