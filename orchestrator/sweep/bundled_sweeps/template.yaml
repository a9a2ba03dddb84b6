# A study: every method is trained on every dataset, architecture and split.
# `ordsweep list` shows what can be named here. `ordsweep data FILE` describes the datasets,
# `ordsweep plan FILE` checks this file, and `ordsweep run FILE` runs it. Running it again trains only what is new.
name: my-study

# Paths are relative to this file.
datasets:
  synthetic: {format: synthetic}                          # drawn images, to try things out
  # leaves: {format: table, path: labels.csv, images: photos, image_column: id, label_column: grade,
  #          group_column: plant, size: [64, 128]}        # height, width
  # scans: {format: folder, path: scans, size: 64, classes: [none, mild, severe], group_pattern: '^(\d+)_'}
  # retina: {format: npz, path: retinamnist.npz, size: 32}

# The first paper's are vgg11, resnet18, mobilenet_v3_large and shufflenet_v2_x2_0.
architectures: [resnet18]

methods:
  - nominal
  - qwk
  - clm
  - obd
  # - {name: obd_fast, method: obd, training: {lr: 1e-3}}   # an entry may have its own name and settings

splits:
  count: 5            # the first paper has 30
  test: 0.2
  validation: 0.1     # a share of the images that are not test images
  grouped: true       # keep each patient's images in one part, where patients are known
  seed: 0
  # settle: {metric: qwk, margin: 0.01}     # stop once more splits would not change the groups

# These are the defaults, and the first paper's recipe.
training:
  lr: 1e-4
  batch_size: 72
  max_epochs: 200
  patience: 5         # epochs without a lower validation loss; null turns early stopping off

# tune: {training: {lr: {log: [1e-5, 1e-2]}}, candidates: 6}     # the same search for every method, on each split

keep_models: best     # weights of the best run of each (dataset, architecture, method); or all, or none
register: false       # true makes each dataset's best run on validation a model, as `ordsweep register` does

# resources: {cpus: 2, gpus: 0.5, max_concurrent: 4}       # per trial; unset, they follow from the machine
