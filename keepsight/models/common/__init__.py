"""What the trackers' networks share."""
