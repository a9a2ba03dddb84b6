# The study of Beckham and Pal (2016): seven methods on Kaggle's retinopathy training images
# The paper is "A simple squared-error reformulation for ordinal classification".
# `ordsweep plan squared-error-2016` says which files to download and where to put them.
name: squared-error-2016
datasets:
  # The paper does not name its preprocessing. Graham's method is the likely one.
  retinopathy: {format: kaggle_dr, path: data/kaggle_dr, parts: [train], size: 256, resize: crop, fundus: graham}
architectures: [beckham_resnet]
methods:
  - {name: cross_entropy, method: nominal, rule: rounded_mean}
  - cheng
  # These settings are the paper's first run of fix_a. Its second run lowers the rate after epoch 118 instead of 61.
  - {name: fix_a, training: {lr: 0.1, lr_steps: [61, 200]}}
  - learn_a
  - learn_a_sigmoid
  - qwk_cold
  - {name: qwk_warm, switch_epoch: 150}
# Each method is trained twice, on splits by patient. There is no test part: the 5% validation part is scored.
splits: {count: 2, test: 0, validation: 0.05}
training:
  optimizer: sgd
  momentum: 0.9         # This is Nesterov momentum.
  lr: 0.01
  lr_steps: [200]
  lr_factor: 0.1
  batch_size: 128
  max_epochs: 250
  patience: null
  monitor: null         # The last epoch is scored, so the validation images are not used to choose anything.
  weight_decay: 1e-4
  class_weights: none
  reduction: mean
  standardize: true
  augment: {crop: 224, rotate: 180, shift: 0.05, zoom: 0.02, flip: both}
