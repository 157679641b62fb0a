learning_rate: {low: 1e-4, high: 1e-2, log: true, grid: [1e-4, 3e-4, 1e-3]}
embedding_learning_rate: {low: 0.002, high: 0.2, log: true, grid: [0.05]}
tokenizer: [chunk, auto, field, random]
tokens: [2, 4, 8, 16]
activation: [softmax, none, relu, softplus, silu, gelu, sigmoid, mish]
"spect, attgate, rope, qknorm, gnorm, attres, tau": # all off, each one on, all on
  - [off, off, off, off, off, off, off]
  - [on, off, off, off, off, off, off]
  - [off, on, off, off, off, off, off]
  - [off, off, on, off, off, off, off]
  - [off, off, off, on, off, off, off]
  - [off, off, off, off, on, off, off]
  - [off, off, off, off, off, on, off]
  - [off, off, off, off, off, off, on]
  - [on, on, on, on, on, on, on]
# A grid search fixes these at their defaults, because varying them would exceed the grid size limit.
heads: {times: [0.5, 1, 2, 4], grid: [1]}
pruning: {low: 0, high: 0.75, grid: [0.5]}
expansion: {times: [0.5, 1], grid: [1]}
width: {times: [0.5, 1, 2], grid: [1]}
depth: {times: [0.5, 1, 1.5], grid: [1]}
