# Athletes with 14 joints, about 150 pixels tall. Chosen on a validation split of the training photos.
#   treadle train examples/lsp.yaml PATH/TO/lsp --out runs/lsp
recipe: keypoints
pck_joints: [left_shoulder, right_hip]
image_size: 128
flip_test: true
width: 48
epochs: 11
validate_every: 4
val_share: 0.05
batch_size: 16
lr: 0.004
backbone_lr_factor: 1
freeze_bn: false
