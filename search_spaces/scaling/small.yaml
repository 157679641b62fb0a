# For fewer than a million training samples. While one axis is swept, the others keep the model's defaults: mostly 64, 2 and 32.
width: [8, 16, 32, 64, 128]
depth: [1, 2, 3, 4, 6]
length: [4, 8, 16, 32, 64]
