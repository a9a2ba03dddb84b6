"""Find the models and the images that several commands take as arguments."""
