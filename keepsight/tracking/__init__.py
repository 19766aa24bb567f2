"""The batched step that all trackers share, and the states of its targets."""
