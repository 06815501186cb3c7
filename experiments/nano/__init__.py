"""The recipe of k3-nano, the small trained model that ships with the package. Needs the `train` extra."""
