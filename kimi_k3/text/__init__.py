"""From text to tokens and back: the tokenizer, the chat format, and reading a reply."""
