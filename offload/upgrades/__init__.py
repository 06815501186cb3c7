"""What earlier releases stored, brought to the present format when it is opened. Nothing else knows the old ones."""
