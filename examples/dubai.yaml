# Satellite images in seven tiles. One tile is held out to validate, and one to test.
#   treadle train examples/dubai.yaml PATH/TO/dubai --out runs/dubai
recipe: segment
classes:  # the set's own classes.json has other colours than its masks
  '#3c1098': building
  '#8429f6': land
  '#6ec1e4': road
  '#fedd3a': vegetation
  '#e2a929': water
ignore: ['#9b9b9b', '#000000']
test_share: 0.15
any_way_up: true
