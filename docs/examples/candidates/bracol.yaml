# This sweep chose the recipe of `bracol-official`. It scores on validation leaves only. Run bracol_split.py first.
name: bracol-candidates
datasets:
  size_64: &bracol
    format: table
    path: bracol/authors-split.csv
    images: bracol/leaf
    image_column: id
    label_column: severity
    split_column: part
    size: [64, 128]
    resize: crop
  size_128: {<<: *bracol, size: [128, 256]}
architectures: [{name: resnet18, pretrained: true}]
methods: [nominal, obd]
splits: {official: true, test: 0, count: 1}
training:
  recipe: finetune
  monitor: null
  augment: {rotate: 10, shift: 0.03, zoom: 0.1, flip: both, brightness: 0.1, contrast: 0.1}
  average_flips: both
keep_models: none
