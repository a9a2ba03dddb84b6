# These are further candidates for `retinamnist-best`, which average each image with its three mirror images.
name: retinamnist-flips
datasets:
  size_224:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    exclude: [test_*]
    size: 224
architectures:
  - &dinov2 {name: dinov2, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}
  - {<<: *dinov2, name: dinov2_strong_decay, training: {weight_decay: 0.4}}
methods: [nominal, {name: corn, rule: mode}]
splits: {official: false, folds: 5, repeats: 2}
training: {average_flips: both}
keep_models: none
