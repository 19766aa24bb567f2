"""Pictures, video, live sources, and the writers of results."""
