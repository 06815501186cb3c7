"""The study `routing`, and warming an install from its traces."""
