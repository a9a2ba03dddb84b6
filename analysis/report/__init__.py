"""Turns the results of a study into the report's sentences, tables, figures and files."""
