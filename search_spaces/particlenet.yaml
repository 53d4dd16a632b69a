# The default space of `ectsearch tune particlenet`. ect.yaml describes the format.

# Neighbours: in (η, φ) for the first block, in the learned features for later blocks.
k: [4, 8, 16]
# EdgeConv blocks.
depth: {low: 2, high: 4}
lr: {low: 1e-3, high: 2e-2, log: true}
# Blocks 1, 2 and later have 0.5, 1 and 2 times as many channels. The published width is 128.
width: [16, 24, 32, 48]
