# This sweep chose the recipe of `retinamnist-best`. It leaves out the test images, and cross-validates on the others.
name: retinamnist-frozen
datasets:
  size_56: &retinamnist
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    exclude: [test_*]
    size: 56
  size_112: {<<: *retinamnist, size: 112}
  size_224: {<<: *retinamnist, size: 224}
architectures:
  - &dinov2 {name: dinov2, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}
  - {<<: *dinov2, name: dinov2_strong_decay, training: {weight_decay: 0.4}}
  - {name: resnet50, frozen: true}
methods: [nominal, obd, {name: corn, rule: mode}, copoc]
splits: {official: false, folds: 5, repeats: 2}
keep_models: none
