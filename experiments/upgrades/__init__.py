"""What studies of earlier releases stored, brought to the present format when it is opened."""
