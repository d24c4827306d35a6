"""The loss scale and how it changes."""
