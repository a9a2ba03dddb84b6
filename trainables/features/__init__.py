"""The features of a frozen trunk. They are computed once for a dataset, and every trial then trains only a head."""
