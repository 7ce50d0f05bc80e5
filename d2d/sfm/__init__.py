"""Structure from motion through pycolmap (the sfm extra)."""
