# A quicker camvid.yaml: a smaller backbone, for half the epochs. Chosen on the validation split.
recipe: segment
classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
ignore: [11]
freeze: 1  # only the decoder learns
image_size: 160
epochs: 6
validate_every: 6
