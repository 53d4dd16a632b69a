# The default space of `ectsearch tune part`. ect.yaml describes the format.

# Self-attention blocks.
depth: {low: 1, high: 4}
heads: [1, 2, 4, 8]
lr: {low: 1e-3, high: 2e-2, log: true}
# The embedding dimension. The published value is 128.
width: [16, 24, 32, 48]
