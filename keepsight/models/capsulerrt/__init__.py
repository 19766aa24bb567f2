"""CapsuleRRT (Ma and Wu, CVPR 2021)."""
