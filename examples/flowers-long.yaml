# flowers.yaml for twice as long, at lower rates. Chosen on a validation split of the training photos.
recipe: classify
model: resnet50
epochs: 4
freeze: 0.887  # all but the last two blocks
backbone_lr_factor: 0.2
crop: 0.5
