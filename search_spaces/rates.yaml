# The default search space of custom models: learning rates only.
learning_rate: {low: 1e-4, high: 1e-2, log: true, grid: [1e-4, 3e-4, 1e-3]}
embedding_learning_rate: {low: 0.002, high: 0.2, log: true, grid: [0.01, 0.05]}
