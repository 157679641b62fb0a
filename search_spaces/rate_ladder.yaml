# `scale` and `handbook` try the default learning rate and its two neighbours, then extend the range while an endpoint is best.
learning_rate: {times: [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]}
