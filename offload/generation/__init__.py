"""Requests that join and leave a batch, with their drafts, the prefix cache and conversations."""
