"""Task scores for many arms at once, as a study."""
