"""A study's report: an HTML page, its figures, and a table for the terminal."""
