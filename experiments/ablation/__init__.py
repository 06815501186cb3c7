"""The study `ablate`: what a change to the routing costs in quality."""
