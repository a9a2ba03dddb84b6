# Four methods on 1,600 real fundus photographs; a 3 MB download, about seven minutes on two cores
# The methods are those that Barbero-Gómez et al. (2022) compare.
# RetinaMNIST is from Yang et al., MedMNIST v2 (2023), and DeepDRiD (Liu et al. 2022). CC BY 4.0.
name: retinamnist
datasets:
  retinamnist:
    format: npz
    path: https://zenodo.org/records/10519652/files/retinamnist.npz?download=1
    checksum: md5:bd4c0672f1bba3e3a89f0e4e876791e4
architectures: [resnet18]
methods: [nominal, qwk, clm, obd]
splits: {official: false, count: 5}    # The official parts are pooled and split afresh.
