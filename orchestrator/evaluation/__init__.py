"""Score one finished model on labelled images.

`labelled_sets` reads the labels and puts them on the model's scale. `grader` runs the model. `graded_sets` grades a set
and leaves out the images that the model has seen, and `notes` tells the user what was left out and what is not known.
The command that joins them is `orchestrator.commands.evaluate`.
"""
