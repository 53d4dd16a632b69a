# The default space of `ectsearch tune module:Class`, unless its ModelSpec gives one. ect.yaml describes the format.

lr: {low: 1e-3, high: 2e-2, log: true}
width: [16, 32, 64]
