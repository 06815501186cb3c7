"""The study `capture`: the values of sites for a whole corpus, as the input of a probe or a sparse autoencoder."""
