"""`bench --paths`: each feature through the calls that users make, beside the plain call and the floor."""
