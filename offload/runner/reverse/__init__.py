"""The reverse pass, for gradients."""
