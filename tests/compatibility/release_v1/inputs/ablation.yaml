bases: [rankmixer]
variants:
  narrow: {expansion: 1}
