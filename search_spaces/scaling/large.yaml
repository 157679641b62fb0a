# For a million training samples or more. While one axis is swept, the others keep the model's defaults: mostly 256, 3 and 100.
width: [32, 64, 128, 256, 512]
depth: [1, 2, 3, 4, 6]
length: [25, 50, 100, 200, 400]
