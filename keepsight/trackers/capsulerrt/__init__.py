"""CapsuleRRT's per-target logic."""
