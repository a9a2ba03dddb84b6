# A 2D and a 3D network on synthetic volumes; no download, about a minute on two cores
# `tiny` sees each slice, and the mean of their features is graded. `tiny_3d` sees the whole volume.
name: volumes
datasets:
  nodules: {format: synthetic, patients: 120, size: [8, 16, 16]}    # Three numbers mean volumes: depth, height, width.
architectures: [tiny, tiny_3d]
methods: [nominal, obd]
splits: {folds: 5, repeats: 2, validation: 0.2}
training: {lr: 3e-3, batch_size: 16, max_epochs: 10, patience: null}
report: {refer_from: suspicious}
register: true
