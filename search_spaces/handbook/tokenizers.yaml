bases: [onetrans, rankmixer]
variants:
  chunk: {tokenizer: chunk}
  auto: {tokenizer: auto}
  field: {tokenizer: field}
  random: {tokenizer: random}
paper: # overrides under --preset paper: one token per field makes the model far larger, so the paper halves its width
  field: {width: 128}
