"""Tests of significance, as functions of arrays and data frames."""
