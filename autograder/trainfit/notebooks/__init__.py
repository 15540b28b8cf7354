"""Notebooks as files: built from their sources, and copied into a workspace."""
