"""What `keepsight bench` measures."""
