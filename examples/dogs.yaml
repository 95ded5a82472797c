# 95 dogs to train on, and 96 others to find. It needs no settings.
#   treadle train examples/dogs.yaml PATH/TO/dogs --out runs/dogs
recipe: reid
