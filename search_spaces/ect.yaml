# The default space of `ectsearch tune ect`. To change it, pass a copy of this file to --space.
#
# Each setting in docs/reference/settings.md can take one of three forms:
#   width: 64                                  fixed
#   width: [32, 64]                            choices
#   lr: {low: 1e-3, high: 1e-2, log: true}     a range; `step` makes it discrete
# Omitted settings keep the recipe's value.

# EdgeConv's neighbours. Values are clipped to the number of neighbours in the data set's longest jet.
k: [4, 8, 16]
# Self-attention blocks.
depth: {low: 1, high: 4}
# Combinations in which heads does not divide width are skipped.
heads: [1, 2, 4, 8]
lr: {low: 1e-3, high: 2e-2, log: true}
# The embedding dimension. EdgeConv has 0.5, 1 and 2 times as many channels. The paper's value is 128.
width: [16, 24, 32, 48]
