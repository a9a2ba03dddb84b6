"""Turn a sweep into its list of trials, and pack the datasets that they need."""
