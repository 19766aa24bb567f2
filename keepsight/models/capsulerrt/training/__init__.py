"""Training that is particular to CapsuleRRT."""
