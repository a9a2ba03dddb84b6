"""The tables that a reader sees, with captions and rounded numbers. The page, LaTeX and the card share them."""
