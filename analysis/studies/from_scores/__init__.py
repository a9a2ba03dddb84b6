"""Read a table of runs' scores, in any of the layouts in which programs and papers give them."""
