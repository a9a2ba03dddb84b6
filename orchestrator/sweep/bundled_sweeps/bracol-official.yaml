# An ensemble of fine-tuned ResNet18s, scored on the 252 coffee leaves that BRACOL's authors tested on; 97 minutes on two cores
# BRACOL is from Krohling, Esgario and Ventura (2019), doi:10.17632/yy2k5y8mxg.1.
# These settings were the best of four that were compared on the validation leaves.
name: bracol-official
datasets:
  bracol:
    format: table
    how_to_get: >-
      Get `dataset-full.csv` and `leaf` from the folder `classification/dataset` of github.com/esgario/lara2018,
      and put them in a folder `bracol` here.
      Then run docs/examples/bracol_split.py, from ordsweep's repository, to write the authors' split.
    path: bracol/authors-split.csv
    images: bracol/leaf
    image_column: id
    label_column: severity
    split_column: part
    size: [128, 256]
    resize: crop
architectures: [{name: resnet18, pretrained: true}]
methods: [nominal]
splits: {official: true, folds: 5}    # Each fold of the training and validation leaves in turn is the validation part.
training:
  recipe: finetune
  monitor: null
  augment: {rotate: 10, shift: 0.03, zoom: 0.1, flip: both, brightness: 0.1, contrast: 0.1}
  average_flips: both
resources: {cpus: 2}    # With one trial on each of two cores, the fifth would leave a core idle.
keep_models: all
register: ensemble
