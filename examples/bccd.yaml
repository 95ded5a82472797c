# Blood cells in microscope images, with VOC labels: treadle train examples/bccd.yaml BCCD
recipe: detect
any_way_up: true
