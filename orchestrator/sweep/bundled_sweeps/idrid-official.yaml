# An ensemble on frozen DINOv2 features, scored on IDRiD's 103 official test images; 14 minutes on two cores
# IDRiD is from Porwal et al. (2018). CC BY 4.0.
# These settings were the best of 87 that were cross-validated on the training images.
name: idrid-official
datasets:
  idrid:
    format: table
    how_to_get: Download IDRiD from https://idrid.grand-challenge.org, and unpack its folder `B. Disease Grading` here.
    image_column: Image name
    label_column: Retinopathy grade
    classes: [none, mild, moderate, severe, proliferative]
    tables:
      train:
        path: B. Disease Grading/2. Groundtruths/a. IDRiD_Disease Grading_Training Labels.csv
        images: B. Disease Grading/1. Original Images/a. Training Set
      test:
        path: B. Disease Grading/2. Groundtruths/b. IDRiD_Disease Grading_Testing Labels.csv
        images: B. Disease Grading/1. Original Images/b. Testing Set
    exclude: [train/IDRiD_118]    # This is a copy of a test image.
    fundus: crop
    size: [490, 588]
    resize: crop
architectures: [{name: dinov2, architecture: timm/vit_small_patch14_dinov2.lvd142m, frozen: true}]
methods: [obd]
splits: {official: true, folds: 5}    # Each fold of the training images in turn is the validation part.
training: {average_flips: horizontal}
report: {refer_from: moderate}
register: ensemble
