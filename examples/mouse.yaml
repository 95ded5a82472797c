# 90 frames of a running mouse, from the side and from below, with 17 points.
#   treadle train examples/mouse.yaml PATH/TO/mouse --out runs/mouse
recipe: keypoints
test_share: 0.2
