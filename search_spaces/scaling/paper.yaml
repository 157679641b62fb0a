# The paper's Figure 6. Other models use RankMixer's sizes.
width: {sizes: [32, 64, 128, 256, 512], with: {depth: 2}}
depth: [2, 4, 6]
length: {sizes: [32, 64, 128, 256], with: {depth: 2}}
models:
  onetrans:
    width: {sizes: [32, 64, 128, 512], with: {depth: 2}}
    depth: {sizes: [2, 4, 8], with: {length: 1024}}
