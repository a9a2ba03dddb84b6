"""The report's conclusions about new patients, and the files that hold the evidence for them."""
