# Death in hospital, from the first 48 hours in intensive care. Chosen on validation splits.
#   treadle train examples/physionet.yaml PATH/TO/physionet --out runs/physionet
recipe: timeseries
label: In-hospital_death
missing: [-1]
categorical: [ICUType]
cutoff: 48h
