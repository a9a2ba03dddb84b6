# Four methods on synthetic images; no download, about two minutes on two cores
# The methods are those that Barbero-Gómez et al. (2022) compare.
name: demo
datasets:
  synthetic: {format: synthetic, patients: 300}
architectures: [tiny, tiny_wide]
methods: [nominal, qwk, clm, obd]
splits: {folds: 5, repeats: 2, validation: 0.2}    # Two repeats are the fewest that support a claim about new patients.
# The networks and the dataset are far smaller than that paper's, so the learning rate is higher and batches smaller.
training: {lr: 3e-3, batch_size: 16, max_epochs: 10, patience: null}
report: {refer_from: moderate}
register: true
