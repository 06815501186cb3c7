"""`train`: a LoRA on a corpus, for its loss or to bring an arm back to the released model."""
