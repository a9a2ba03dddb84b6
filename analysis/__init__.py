"""Turn trained networks' outputs into metrics, statistical tests and a report, without importing torch or Ray."""
