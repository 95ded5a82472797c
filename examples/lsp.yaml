# Athletes with 14 joints, about 150 pixels tall.
#   treadle train examples/lsp.yaml PATH/TO/lsp --out runs/lsp
recipe: keypoints
pck_joints: [left_shoulder, right_hip]
