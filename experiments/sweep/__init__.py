"""What the studies share: the corpus, arms, waves, the results' folder and statistics."""
