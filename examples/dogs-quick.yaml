# A quicker dogs.yaml: one epoch.
recipe: reid
image_size: 128
epochs: 1
val_share: 0.1
