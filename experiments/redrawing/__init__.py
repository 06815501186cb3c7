"""Drawing finished studies again, alone or together, without the model."""
