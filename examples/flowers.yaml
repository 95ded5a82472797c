# Five kinds of flower, 160 training photos each. Chosen on a validation split of the training photos, to be quick.
#   treadle train examples/flowers.yaml PATH/TO/flowers --out runs/flowers
recipe: classify
model: resnet50
epochs: 2
validate_every: 2
freeze: 0.887  # all but the last two blocks
lr: 0.01
backbone_lr_factor: 0.5
crop: 0.7
colour: 0.1
