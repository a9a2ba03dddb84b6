# This is a further candidate for `retinamnist-best`, which fine-tunes a pretrained ResNet18.
name: retinamnist-finetuned
datasets:
  size_64:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    exclude: [test_*]
    size: 64
architectures: [{name: resnet18, pretrained: true}]
methods: [nominal]
splits: {official: false, folds: 5, repeats: 2}
training:
  recipe: finetune
  augment: {rotate: 30, shift: 0.05, zoom: 0.1, flip: both, brightness: 0.1, contrast: 0.1}
  average_flips: both
keep_models: none
