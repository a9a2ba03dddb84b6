# This sweep compares candidates for `idrid-official`, by cross-validation on the training images alone.
name: idrid-candidates
datasets:
  crop_448: &idrid
    format: table
    image_column: Image name
    label_column: Retinopathy grade
    tables:
      train:
        path: B. Disease Grading/2. Groundtruths/a. IDRiD_Disease Grading_Training Labels.csv
        images: B. Disease Grading/1. Original Images/a. Training Set
    exclude: [train/IDRiD_118]    # This image is also in the test set.
    fundus: crop
    size: 448
    resize: crop
  graham_448: {<<: *idrid, fundus: graham}
  crop_644: {<<: *idrid, size: [532, 644]}
architectures:
  - &dinov2 {name: default_decay, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}
  - {<<: *dinov2, name: weak_decay, training: {weight_decay: 0.1}}
  - {<<: *dinov2, name: strong_decay, training: {weight_decay: 1}}
methods:
  - nominal
  - {name: nominal_mean, method: nominal, rule: rounded_mean}
  - obd
  - corn
  - {name: corn_mean, method: corn, rule: rounded_mean}
  - copoc
  - {name: copoc_mean, method: copoc, rule: rounded_mean}
  - soft_beta
  - {name: soft_beta_mean, method: soft_beta, rule: rounded_mean}
splits: {folds: 5, repeats: 2}
report: {metrics: [qwk, auc_codes]}
keep_models: none
