"""Checkpoints as other programs save them. Each must give the features of the network that it was saved from."""

import json
import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import ordsweep
from orchestrator.models.exported_program import example_images, export_program
from orchestrator.planning.cells import resolve_cells
from orchestrator.planning.starting_weights import store_starting_weights
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import DINOV2, small_sweep, trial_for
from trainables.data.preprocessing import Preprocessing
from trainables.features.extraction import feature_sets
from trainables.networks.model_zoos import join_options
from trainables.training.network import Network
from trainables.weights.checkpoint_file import read_checkpoint
from trainables.weights.stored import StartingWeights, weights_file

VIT, HALVES = "timm/test_vit", [[0.5] * 3] * 2
VIT_NAMES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
}
IN_FILES = {"blocks": "encoder.layer", "attn.proj": "attention.output.dense", "attn.qkv": "attention.attention.{}"}
IN_FILES |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
IN_MEMORY = {"blocks": "layers", "attn.proj": "attention.o_proj", "attn.qkv": "attention.{:.1}_proj"}


def trial_of(architecture, side=None, **keys):
    """Resolve a trial. Without `side`, its sweep leaves the images' size open."""
    entry = {"name": architecture, "weights": "w.pt", "normalisation": HALVES} | keys
    dataset = {"format": "synthetic"} | ({"size": side} if side else {})
    sweep = load_sweep(small_sweep(architectures=[entry], datasets={"eyes": dataset}))
    return resolve_cells(sweep, store_starting_weights(sweep, Path("cache")))[0].trial


def assert_same_features(architecture, theirs, size=160, n_features=None, **keys):
    trial = trial_of(architecture, **keys)
    weights = StartingWeights.load(Path("cache", weights_file(trial.weights)))
    ours = Network(trial, 3, (size, size), weights, n_features=n_features).eval()
    images = torch.randint(0, 256, (2, size, size, 3), generator=torch.Generator().manual_seed(0)).byte()
    expected = theirs.eval()(images.permute(0, 3, 1, 2) / 127.5 - 1).flatten(1)
    for network in (ours, Network.from_safetensors(ours.to_safetensors())):
        torch.testing.assert_close(network.features(images), expected, atol=1e-4, rtol=1e-4)
    return ours


def advised(architecture, **keys):
    with pytest.raises(ordsweep.InputError) as refusal:
        trial_of(architecture, **keys)
    return re.search("`architecture: (.*?)`", str(refusal.value))[1]


def vit(name="test_vit", **arguments):
    """Return a ViT in which no two tensors are alike, and whose tokens are so small that the epsilon matters."""
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **arguments)
    for name, parameter in network.named_parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
        parameter.data *= 0.001 if name.startswith(tuple(VIT_NAMES)) else 1
    return network


def vit_of_transformers(network, blocks=IN_FILES):
    renamed = {}
    for name, tensor in network.state_dict().items():
        name = "layer" + name if name.startswith("norm.") else name
        for old, new in (VIT_NAMES | blocks | {"norm1": "layernorm_before", "norm2": "layernorm_after"}).items():
            name = name.replace(old, new)
        parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True) if "{" in name else [("", tensor)]
        renamed |= {"vit." + name.format(role): part for role, part in parts}
    return renamed | {"vit.pooler.dense.bias": torch.ones(64), "classifier.bias": torch.ones(3)}


@pytest.mark.parametrize("blocks", [IN_FILES, IN_MEMORY])
def test_a_vit_of_transformers_keeps_its_epsilon_and_its_positions(blocks):
    theirs = vit(img_size=64, norm_layer=partial(nn.LayerNorm, eps=1e-12))
    torch.save(vit_of_transformers(theirs, blocks), "w.pt")
    assert_same_features(advised(VIT), theirs, 64)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_features(f"{VIT}+size=64+eps=1e-6", theirs, 64)


def test_a_dinov2_of_transformers_is_built_for_the_images_with_that_librarys_resampling():
    theirs = vit("vit_small_patch14_dinov2", img_size=70)
    names = IN_MEMORY | {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"}
    torch.save(vit_of_transformers(theirs, names), "w.pt")
    plain = "timm/vit_small_patch14_dinov2"
    for size, training in [(28, {}), (42, {"augment": {"crop": 28}})]:
        datasets, entry = {"eyes": {"format": "synthetic", "size": size}}, {"name": plain, "weights": "w.pt"}
        sweep = load_sweep(small_sweep(architectures=[entry], datasets=datasets, training=training))
        with pytest.raises(ordsweep.InputError, match=rf"`architecture: {plain}\+size=28`"):
            store_starting_weights(sweep, Path("cache"))
    table = theirs.pos_embed.data
    resampled = nn.functional.interpolate(table[0, 1:].T.reshape(1, -1, 5, 5), (2, 2), mode="bicubic")
    ours = StartingWeights.load(Path("cache", weights_file(trial_of(f"{plain}+size=28").weights))).state["pos_embed"]
    torch.testing.assert_close(ours, torch.cat([table[:, :1], resampled.flatten(2).mT], 1), atol=1e-9, rtol=1e-5)


def test_the_files_beside_the_weights_give_the_settings_and_the_normalisation():
    torch.save(vit_of_transformers(theirs := vit()), "w.pt")
    Path("config.json").write_text(json.dumps({"model_type": "vit", "layer_norm_eps": 1e-6, "hidden_act": "gelu"}))
    processor = {"image_mean": HALVES[0], "image_std": HALVES[1]}
    Path("preprocessor_config.json").write_text(json.dumps(processor))
    assert_same_features(VIT, theirs, normalisation=None)
    assert advised(f"{VIT}+eps=1e-12") == VIT
    for change in ({"do_rescale": False}, {"do_normalize": False}, {"image_mean": [np.nan] * 3}, {"rescale_factor": 1}):
        Path("preprocessor_config.json").write_text(json.dumps(processor | change))
        with pytest.raises(ordsweep.InputError, match="`normalisation: "):
            trial_of(VIT, normalisation=None)
    Path("config.json").write_text("{")
    with pytest.raises(ordsweep.InputError, match=r"config\.json beside it cannot be read"):
        trial_of(VIT)


@pytest.mark.parametrize(
    ("config", "extra", "cause"),
    [
        ({"hidden_act": "gelu_new"}, [], "activation: gelu_new, not gelu"),
        ({"num_attention_heads": 4}, [], "heads: 4, not 2"),
        ({"model_type": "beit"}, [], "model_type 'beit'"),
        ({}, ["vit.embeddings.distillation_token"], "distillation_token"),
    ],
)
def test_a_network_of_transformers_that_would_compute_something_else_is_refused(config, extra, cause):
    torch.save(vit_of_transformers(vit()) | dict.fromkeys(extra, torch.ones(1)), "w.pt")
    Path("config.json").write_text(json.dumps({"model_type": "vit"} | config))
    with pytest.raises(ordsweep.InputError, match=f"{cause}.*a plugin"):
        trial_of(f"{VIT}+eps=1e-12")


def test_a_resnet_of_transformers_loads_unless_its_strides_are_elsewhere():
    theirs, renamed = timm.create_model("resnet18", num_classes=0, zero_init_last=False), {}
    for name, tensor in theirs.state_dict().items():
        name = re.sub(r"^layer(\d)", lambda at: f"encoder.stages.{int(at[1]) - 1}.layers", name)
        name = re.sub(r"(conv|bn)(\d)", lambda at: f"layer.{int(at[2]) - 1}.{at[1]}", name)
        name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        name = name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
        renamed["resnet." + re.sub(r"^layer\.0", "embedder.embedder", name)] = tensor
    torch.save(renamed, "w.pt")
    assert_same_features(advised("resnet18_small_stem"), theirs, 32)
    Path("config.json").write_text(json.dumps({"model_type": "resnet", "downsample_in_first_stage": True}))
    with pytest.raises(ordsweep.InputError, match="downsample_in_first_stage"):
        trial_of("resnet18")


@pytest.mark.parametrize("pool", ["avg", "token"])
def test_with_fc_norm_the_user_says_what_is_pooled(pool):
    torch.save({"model": (theirs := vit(global_pool=pool, fc_norm=True)).state_dict()}, "w.pt")
    with pytest.raises(ordsweep.InputError, match=rf"`fc_norm`.*`\+pool={pool}`"):
        trial_of(VIT)
    assert_same_features(f"{VIT}+pool={pool}", theirs, n_features=64, frozen=True)
    Path("own.safetensors").write_bytes(assert_same_features(f"{VIT}+pool={pool}", theirs).to_safetensors())
    with pytest.raises(ordsweep.InputError, match=rf"Write `architecture: {VIT}\+pool={pool}`"):
        trial_for(None, {"name": f"{VIT}+pool={pool}+eps=1e-5", "weights": "own.safetensors"})


def test_options_give_one_trial_however_they_are_written_and_wrong_ones_are_refused():
    torch.save(vit(global_pool="avg").state_dict(), "w.pt")
    assert trial_of(f"{VIT}+pool=avg+eps=0.00001").id == trial_of(f"{VIT}+eps=1e-5+pool=avg").id
    for options in ("pool=mean", "eps=0", "eps=nan", "size=-1", "heads=3", "pool=avg+pool=token", ""):
        with pytest.raises(ordsweep.InputError, match="The options are"):
            trial_of(f"{VIT}+{options}")
    with pytest.raises(ordsweep.InputError, match=r"nearest size .* is 64"):
        trial_of(f"{VIT}+size=60")
    with pytest.raises(ordsweep.InputError, match="plain ViTs"):
        trial_of("timm/test_resnet+eps=1e-5")
    with pytest.raises(ordsweep.InputError, match="describes a checkpoint"):
        trial_for(None, {"name": f"{VIT}+pool=avg", "frozen": True})


def test_each_option_gives_other_trials_and_features_and_reaches_an_exported_program():
    theirs = vit(img_size=32, global_pool="avg", norm_layer=partial(nn.LayerNorm, eps=1e-12))
    torch.save(theirs.state_dict(), "w.pt")
    names = [f"{VIT}+pool=avg+size=32+eps=1e-12", f"{VIT}+pool=token+size=32+eps=1e-12", f"{VIT}+pool=avg+size=32"]
    trials = [trial_of(name, frozen=True) for name in names]
    assert len({trial.weights for trial in trials}) == 1
    assert len({trial.id for trial in trials}) == len({feature_sets(trial)[0].key for trial in trials}) == 3
    restored = Network.from_safetensors(assert_same_features(names[0], theirs, 32).to_safetensors())
    images = torch.randint(0, 256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
    expected = restored.head(theirs(images.permute(0, 3, 1, 2) / 127.5 - 1))
    program = export_program(restored, partial(example_images, settings=Preprocessing(32, 32)))
    torch.testing.assert_close(program.exported.module()(images), expected, atol=1e-4, rtol=1e-4)


def test_an_epsilon_is_refused_where_no_layer_would_take_it(monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, norm_layer="rmsnorm"))
    with pytest.raises(ordsweep.InputError, match="LayerNorm"):
        trial_of(f"{VIT}+eps=1e-3")


def test_a_normalisation_after_the_pooling_does_not_pass_for_a_classifier():
    torch.save(vit().state_dict() | vit(global_pool="avg").state_dict(), "w.pt")
    with pytest.raises(ordsweep.InputError, match=r"would run without \(fc_norm"):
        trial_of(VIT)


def test_a_size_that_is_neither_the_checkpoints_nor_the_images_is_refused():
    torch.save((theirs := vit(img_size=64)).state_dict(), "w.pt")
    assert_same_features(advised(f"{VIT}+size=32", side=64), theirs, 64)
    assert trial_of(f"{VIT}+size=32", side=32).weights


def clip_of_its_authors(network):
    names = {"patch_embed.proj": "conv1", "pos_embed": "positional_embedding", "cls_token": "class_embedding"}
    names |= {"blocks": "transformer.resblocks", "norm_pre": "ln_pre", "norm.": "ln_post.", "norm": "ln_"}
    names |= {"qkv.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj"}
    renamed = {"positional_embedding": torch.ones(77, 8)}  # those of its texts
    for name, tensor in network.state_dict().items():
        for old, new in names.items():
            name = name.replace(old, new)
        renamed["visual." + name] = tensor.squeeze() if name.endswith("embedding") else tensor
    return renamed


def test_the_layout_of_clips_authors_keeps_its_patches_and_its_positions():
    torch.save(clip_of_its_authors(theirs := vit(img_size=64)), "w.pt")
    assert_same_features(advised(f"{VIT}+eps=1e-6"), theirs, 64)
    torch.save(clip_of_its_authors(vit(img_size=80, patch_size=8)), "w.pt")
    with pytest.raises(ordsweep.InputError, match="another network"):
        trial_of(VIT)


def saved_by_ordsweep(architecture, size):
    network = Network(trial_for(None, architecture), 3, (size, size)).eval()
    network.normalisation = torch.full((2, 3, 1, 1), 0.5)
    Path("own.safetensors").write_bytes(network.to_safetensors())
    return network.trunk, {"weights": "own.safetensors", "normalisation": None}


def test_a_vit_that_ordsweep_trained_at_another_size_can_keep_its_positions(capsys):
    name = "timm/vit_tiny_patch16_224"
    theirs, keys = saved_by_ordsweep(name, 256)
    assert_same_features(f"{name}+size=256", theirs, 256, **keys)
    assert "`architecture:" not in "".join(capsys.readouterr())
    trial_of(name, **keys)
    assert f"`architecture: {name}+size=256`" in "".join(capsys.readouterr())


def test_what_ordsweep_trained_loads_under_another_name_only_if_that_computes_the_same():
    theirs, keys = saved_by_ordsweep("resnet18", 32)
    assert_same_features("timm/resnet18", theirs, 32, **keys)
    assert advised("timm/resnetblur18", **keys) == "resnet18"


@pytest.mark.parametrize("seed", range(8))
def test_whoever_follows_the_refusals_gets_the_features_of_the_checkpoint(seed):
    choose = random.Random(seed).choice
    layout = [nn.Module.state_dict, vit_of_transformers, clip_of_its_authors, nn.Module.state_dict][seed % 4]
    size, eps = choose([32, 48, 160, 176]), choose([1e-12, 1e-6, 1e-5])
    options = {"pool": choose(["avg", "token"])} if seed % 4 == 3 else {}
    pooling = {"global_pool": options["pool"], "fc_norm": True} if options else {}
    theirs = vit(img_size=size, norm_layer=partial(nn.LayerNorm, eps=eps), **pooling)
    tensors = layout(theirs)
    torch.save(choose([tensors, {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in tensors.items()}}]), "w.pt")
    name = join_options(VIT, options | {"eps": eps} | choose([{}, {"size": 64}, {"size": size}]))
    try:
        trial_of(name, side=size)
    except ordsweep.InputError:
        name = advised(name, side=size)
    assert_same_features(name, theirs, size)


def test_a_trunk_inside_a_sequential_loads_unless_a_layer_was_taken_out():
    student, teacher = (nn.Sequential(*list(torchvision.models.resnet18().children())[:-1]) for _ in range(2))
    torch.save(
        {"student": student.state_dict(), "teacher": nn.Sequential(teacher, nn.Linear(512, 3)).state_dict()}, "w.pt"
    )
    with pytest.raises(ordsweep.InputError, match=r'`weights_prefix: "teacher\.0"`'):
        trial_of("resnet18")
    assert_same_features("resnet18", teacher, 32, weights_prefix="teacher")
    del teacher[3]  # its first pooling
    torch.save(teacher.state_dict(), "w.pt")
    with pytest.raises(ordsweep.InputError, match="another network"):
        trial_of("resnet18")


def test_a_teacher_with_its_blocks_in_chunks_keeps_its_positions():
    theirs = vit(img_size=64)
    chunk = partial(re.sub, r"^blocks\.(\d)", lambda at: f"blocks.{int(at[1]) // 3}.{at[1]}")
    torch.save({"teacher": {f"backbone.{chunk(name)}": each for name, each in theirs.state_dict().items()}}, "w.pt")
    assert_same_features(advised(VIT), theirs, 64)


def test_timm_converts_the_layout_of_convnexts_authors():
    theirs, renamed = timm.create_model("test_convnext", num_classes=0, ls_init_value=1.0), {}
    for name, tensor in theirs.state_dict().items():
        name = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", name.replace("stem", "downsample_layers.0"))
        name = name.replace("blocks.", "").replace("conv_dw", "dwconv").replace("mlp.fc", "pwconv")
        renamed[name.removeprefix("head.")] = tensor
    torch.save({"model": renamed}, "w.pt")
    assert_same_features("timm/test_convnext", theirs, 32)


class ThroughNumpy:
    def __reduce__(self):
        return np.save, ("code was run", 0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_numpys_numbers_beside_the_weights_are_skipped_and_its_functions_are_not_run(is_zip):
    save = partial(torch.save, f="w.pt", _use_new_zipfile_serialization=is_zip)
    scores = [np.float64(0.8), np.float32(1), np.int64(3), np.bool_(True), np.eye(2), np.array(["a", None])]
    save({"model": {"weight": torch.ones(2)}, "best_kappa": scores[0], "history": scores})
    assert {name: each.tolist() for name, each in read_checkpoint(Path("w.pt")).items()} == {"model.weight": [1, 1]}
    if not is_zip:  # as NumPy 1 wrote it
        Path("w.pt").write_bytes(Path("w.pt").read_bytes().replace(b"numpy._core", b"numpy.core"))
        assert list(read_checkpoint(Path("w.pt"))) == ["model.weight"]
    save({"weight": torch.ones(2), "score": np.array([ThroughNumpy()])})
    with pytest.raises(ordsweep.InputError, match="could run code"):
        read_checkpoint(Path("w.pt"))
    assert not list(Path().glob("code was run*"))


@pytest.mark.long
def test_the_dinov2_of_transformers_gives_the_weights_of_timms_copy(model_hub):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "*.safetensors"])
    entry = {"name": DINOV2.partition(".")[0], "weights": f"{folder}/model.safetensors"}
    with pytest.raises(ordsweep.InputError, match="Give the side of your images"):
        trial_for(None, entry)
    converted = trial_for(None, entry | {"name": entry["name"] + "+size=518"})
    assert converted.weights == trial_for(None, {"name": DINOV2, "pretrained": True}).weights
