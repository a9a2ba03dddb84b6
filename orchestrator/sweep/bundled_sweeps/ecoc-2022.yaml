# The full study of Barbero-Gómez et al. (2022): 960 trials on Kaggle's retinopathy images and the Adience faces
# Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022), doi:10.1007/s11063-022-10824-7.
# `ordsweep plan ecoc-2022` says which files to download and where to put them.
name: ecoc-2022
datasets:
  retinopathy: {format: kaggle_dr, path: data/kaggle_dr, size: 128, resize: crop}
  adience: {format: adience, path: data/adience, size: 256, resize: crop}
architectures: [vgg11, resnet18, mobilenet_v3_large, shufflenet_v2_x2_0]
methods: [nominal, qwk, clm, obd]
# The paper pools Kaggle's parts and splits by image, so most test images show a person who is also trained on.
# For results that hold for new people, remove `grouped: false`.
splits: {official: false, count: 30, test: 0.2, validation: 0.1, grouped: false}
# On a recent GPU, add `precision: bfloat16` for speed. The target of 8 hours on one H100 is for that precision.
training: {lr: 1e-4, batch_size: 72, max_epochs: 200, patience: 5, class_weights: exponential}
report: {metrics: [qwk, auc_codes, rmse, spearman, ccr, ms, gms]}    # These are the paper's seven.
