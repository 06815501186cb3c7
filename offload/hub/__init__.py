"""Installing a checkpoint from the Hugging Face hub, whole or as it is needed."""
