# The first paper's four methods on synthetic images; no download, about two minutes on two cores
name: demo
datasets:
  synthetic: {format: synthetic, patients: 600}
architectures: [tiny, tiny_wide]
methods: [nominal, qwk, clm, obd]
splits: {count: 4}
# Far smaller networks and data than the paper's, so larger steps and more of them per epoch.
training: {lr: 3e-3, batch_size: 32, max_epochs: 12}
register: true
