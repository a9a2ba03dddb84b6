# An ensemble on frozen DINOv2 features, scored on RetinaMNIST's 400 official test images; three minutes on two cores
# RetinaMNIST is from Yang et al., MedMNIST v2 (2023), and DeepDRiD (Liu et al. 2022). CC BY 4.0.
# These settings were the best of 41 that were cross-validated on the training and validation images.
name: retinamnist-best
datasets:
  retinamnist:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
    size: 224    # The 28-pixel images are enlarged to this size.
architectures: [{name: dinov2, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}]
methods: [nominal]
splits: {official: true, folds: 5}    # Each fold of the training and validation images in turn is the validation part.
training: {weight_decay: 0.4}
register: ensemble
