# This file describes a study, which ordsweep calls a sweep. Every method is trained with every architecture on every
# split of every dataset. One such training is called a trial.
#   ordsweep list         shows the methods, architectures and dataset formats that you can name here
#   ordsweep data FILE    describes the datasets
#   ordsweep plan FILE    checks this file, and estimates the training time
#   ordsweep run FILE     trains and writes the report; running it again trains only the unfinished trials

# Other commands refer to the sweep by this name, as in `ordsweep status my-study`.
name: my-study

# Give each dataset a name of your choice. Paths are relative to this file.
datasets:
  # These images are generated, so that you can try ordsweep without data. Replace them with your own.
  synthetic: {format: synthetic}
  # A table has a row for each image. `group_column` says which images belong together, such as those of one patient
  # or plant. `size` is the height and width in pixels to which the images are resized.
  # leaves: {format: table, path: labels.csv, images: photos, image_column: id, label_column: grade,
  #          group_column: plant, size: [64, 128]}
  # A folder has a subfolder for each class. List the classes from lowest to highest. `group_pattern` is a regular
  # expression that takes the patient's id from a file's name.
  # scans: {format: folder, path: scans, size: 64, classes: [none, mild, severe], group_pattern: '^(\d+)_'}
  # An npz file holds arrays of images and labels, as MedMNIST's files do.
  # retina: {format: npz, path: retinamnist.npz, size: 32}

# These are the networks to train.
# Barbero-Gómez et al. (2022) use vgg11, resnet18, mobilenet_v3_large and shufflenet_v2_x2_0.
architectures: [resnet18]

# A method is a way to learn an ordered scale. The report compares the methods with each other.
methods:
  - nominal           # ordinary classification, which ignores the order of the classes
  - qwk               # a loss based on quadratic weighted kappa
  - clm               # a cumulative link model: one score, with learnt thresholds between the classes
  - obd               # ordinal binary decomposition: a yes-or-no output for each boundary between classes
  # An entry can have its own name and its own settings:
  # - {name: obd_fast, method: obd, training: {lr: 1e-3}}

# A split divides a dataset into training, validation and test images. Cross-validation deals the images into folds at
# random, and makes one split for each fold, which is its test part.
splits:
  folds: 5
  repeats: 6          # the most times that cross-validation is done, each time with new folds
  settle: precision   # Stop sooner, often after two or three repeats, once more would hardly narrow the intervals.
  validation: 0.1     # the share of the images outside the fold that is used to choose the best epoch
  grouped: true       # If patients are known, all of a patient's images go into the same part.
  seed: 0
# For independent random splits, as in Barbero-Gómez et al. (2022), write `splits: {count: 30, test: 0.2}` instead.

# These values are the defaults, which follow Barbero-Gómez et al. (2022).
training:
  lr: 1e-4            # the learning rate
  batch_size: 72
  max_epochs: 200
  patience: 5         # Training stops after this many epochs without a lower validation loss. null never stops early.

# With `tune`, every method tries the same six learning rates on each split, and keeps its best on validation images.
# tune: {training: {lr: {log: [1e-5, 1e-2]}}, candidates: 6}

# `best` keeps the weights of the best run of each combination of dataset, architecture and method.
# The other choices are `all` and `none`.
keep_models: best

# With `true`, each dataset's best run on validation images becomes a model that can grade new images.
# You can also do that later, with `ordsweep register`.
register: false

# `cpus` and `gpus` are for one trial, and `max_concurrent` limits how many trials run at once.
# If you leave them out, they are chosen to suit the machine.
# resources: {cpus: 2, gpus: 0.5, max_concurrent: 4}
