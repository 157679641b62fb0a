learning_rate: {low: 1e-3, high: 1e-2, log: true}
embedding_learning_rate: [0.01, 0.05, 0.1]
