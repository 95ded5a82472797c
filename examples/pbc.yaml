# Among patients followed for two years: death within eight, from the visits of those two.
#   treadle train examples/pbc.yaml PATH/TO/pbc --out runs/pbc
recipe: timeseries
label: status
positive: [2]
event_time: futime
cutoff: 730d
horizon: 8y
batch_size: 16
