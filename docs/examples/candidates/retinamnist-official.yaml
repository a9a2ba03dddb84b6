# This sweep chose the settings of the bundled sweep `retinamnist-official`. It compares six candidates, and uses no
# test image. The criterion was fixed beforehand: the highest sum of AUC and accuracy on the official validation part.
name: retinamnist-candidates
datasets:
  retinamnist:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    size: 56
architectures:
  - {name: scratch, architecture: resnet18}
  - {name: pretrained, architecture: timm/resnet18.a1_in1k, pretrained: true}
  - {name: pretrained_gently, architecture: timm/resnet18.a1_in1k, pretrained: true, training: {lr: 2e-4}}
methods: [nominal, {name: corn, rule: mode}]
splits: {official: true, test: 0, count: 1}
training:
  lr: 1e-3
  schedule: cosine
  max_epochs: 30
  patience: null
  class_weights: none
  augment: {rotate: 30, shift: 0.05, zoom: 0.1, flip: both}
keep_models: none
