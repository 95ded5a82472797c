# 35 real frames of one hand. They follow each other, so this shows that the network can fit them, and no more.
#   treadle train examples/depth-hand.yaml PATH/TO/formats/depth-hand --out runs/depth-hand
recipe: handpose
epochs: 120
batch_size: 8
validate_every: 20
rotate: 10
zoom_share: 0.05
shift_mm: 3
