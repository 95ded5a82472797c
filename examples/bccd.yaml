# Three kinds of blood cells under a microscope, with VOC labels.
#   treadle train examples/bccd.yaml PATH/TO/bccd --out runs/bccd
recipe: detect
any_way_up: true
