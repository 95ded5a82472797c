# Five kinds of flower, 160 training photos each. It needs no settings.
#   treadle train examples/flowers.yaml PATH/TO/flowers --out runs/flowers
recipe: classify
