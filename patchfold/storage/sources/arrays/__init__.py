"""Dense arrays, cubes and scenes."""
