"""Installing a checkpoint from the Hugging Face hub, whole or as its experts are needed."""
