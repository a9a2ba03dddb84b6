name: plugins
plugins: [my_loss.py, my_parts.py]
datasets:
  synthetic: {format: synthetic, patients: 100}
architectures: [two_convolutions]
methods:
  - nominal
  - {name: distance_penalty, strength: 1.0}
  - gaussian
splits: {count: 2}
training: {lr: 3e-3, batch_size: 16, max_epochs: 5}
