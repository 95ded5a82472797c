# 95 dogs to train on, and 96 others to find. Chosen on identities held out from the training images.
#   treadle train examples/dogs.yaml PATH/TO/dogs --out runs/dogs
recipe: reid
image_size: 128
epochs: 4
validate_every: 2
val_share: 0.1
