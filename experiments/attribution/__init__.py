"""The study `attribute`: which parts of the model an answer or a loss depends on, estimated and then checked."""
