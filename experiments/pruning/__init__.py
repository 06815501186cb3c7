"""A smaller checkpoint, without the experts that a mask leaves out."""
