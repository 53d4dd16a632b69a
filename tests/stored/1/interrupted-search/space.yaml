lr: {low: 1e-3, high: 3e-2, log: true}
k: [2, 4]
