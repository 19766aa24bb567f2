"""Labelled pictures and sequences on disk."""
