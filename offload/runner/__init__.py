"""One pass: chunks of tokens go through the layers."""
