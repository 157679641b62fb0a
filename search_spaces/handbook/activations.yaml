bases: [onetrans]
variants:
  softmax: {activation: softmax}
  none: {activation: none}
  relu: {activation: relu}
  softplus: {activation: softplus}
  silu: {activation: silu}
  gelu: {activation: gelu}
  sigmoid: {activation: sigmoid}
  mish: {activation: mish}
