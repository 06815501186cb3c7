"""Where each block of weights is now, and how it gets to the device."""
