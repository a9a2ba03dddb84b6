# This sweep compares six methods on fundus photographs and on coffee leaves, and tunes each method's learning rate.
# Four are from Barbero-Gómez et al. (2022), `fix_a` is from Beckham and Pal (2016), and `corn` is from neither.
# docs/development.md says where the data come from. Put them beside this file.
name: two-datasets
datasets:
  retinamnist: {format: npz, path: retinamnist.npz}
  bracol:
    format: table
    path: bracol/dataset-full.csv
    images: bracol/leaf
    image_column: id
    label_column: severity
    size: [32, 64]
architectures: [resnet18, shufflenet_v2_x0_5]
methods: [nominal, qwk, clm, obd, fix_a, corn]
splits: {count: 5, tuning_part: 0.2}
training: {max_epochs: 20}
tune: {training: {lr: {log: [1e-4, 1e-2]}}, candidates: 3}
