# Athletes with 14 joints, about 150 pixels tall. Chosen on a validation split of the training photos.
#   treadle train examples/lsp.yaml PATH/TO/lsp --out runs/lsp
recipe: keypoints
pck_joints: [left_shoulder, right_hip]
image_size: 128
flip_test: true
