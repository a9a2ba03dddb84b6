"""Draws the report's figures with matplotlib."""
