"""Run one finished model on images, for the commands `evaluate`, `explain` and `register --calibrate-on`.

`labelled_sets` reads the labels and puts them on the model's scale. `grader` runs the model. `graded_sets` grades a set
and leaves out the images that the model has seen, and `notes` tells the user what was left out and what is not known.
`calibration_images` uses those steps for `register`, and `explanation` finds where the model looked.
"""
