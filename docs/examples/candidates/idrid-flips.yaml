# These are further candidates for `idrid-official`, which average each image with its mirror image.
name: idrid-flips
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
  crop_588: {<<: *idrid, size: [490, 588]}
architectures: [{name: mirrored, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}]
methods: [obd, corn, {name: corn_mean, method: corn, rule: rounded_mean}]
splits: {folds: 5, repeats: 2}
training: {average_flips: horizontal}
report: {metrics: [qwk, auc_codes]}
keep_models: none
