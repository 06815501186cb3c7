"""The study `verify`: how far each fast path is from the reference."""
