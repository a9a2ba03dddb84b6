# ResNet18 on RetinaMNIST's official split, five seeds, to compare with published results; 15 minutes on two cores
# RetinaMNIST is from Yang et al., MedMNIST v2 (2023), and DeepDRiD (Liu et al. 2022). CC BY 4.0.
# These settings were the best of six that were tried on the validation images. They use no pretrained weights.
name: retinamnist-official
datasets:
  retinamnist:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    size: 56            # The 28-pixel images are enlarged to this size.
architectures: [resnet18]
methods: [nominal]
splits: {official: true, count: 5}
training:
  lr: 1e-3
  schedule: cosine
  max_epochs: 30
  patience: null        # All epochs are trained, and the one with the lowest validation loss is scored.
  class_weights: none
  augment: {rotate: 30, shift: 0.05, zoom: 0.1, flip: both}
