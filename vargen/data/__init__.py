"""Readers of the files that people bring: prompts, captions, images and videos."""
