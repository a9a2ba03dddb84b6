"""The report's conclusions about new patients, and the files and tables that hold the evidence for them."""
