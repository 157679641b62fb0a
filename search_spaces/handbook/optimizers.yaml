bases: [rankmixer]
tune_rate: true # with one shared learning rate, the comparison would favour the optimizer that it suits
variants:
  adamw: {optimizer: adamw}
  rmsprop: {optimizer: rmsprop}
  laprop: {optimizer: laprop}
  muon: {optimizer: muon}
  scion: {optimizer: scion}
  soap: {optimizer: soap}
