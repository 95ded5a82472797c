# Five kinds of flower, 160 training photos each. Chosen on a validation split of the training photos.
#   treadle train examples/flowers.yaml PATH/TO/flowers --out runs/flowers
recipe: classify
model: resnet50
epochs: 4
freeze: 0.887  # all but the last two blocks
backbone_lr_factor: 0.2
crop: 0.5
