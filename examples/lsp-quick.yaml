# A quicker lsp.yaml: three epochs, and no flip test. Chosen on a validation split of the training photos.
recipe: keypoints
pck_joints: [left_shoulder, right_hip]
image_size: 128
width: 48
epochs: 3
validate_every: 3
val_share: 0.05
batch_size: 16
lr: 0.004
backbone_lr_factor: 1
freeze_bn: false
