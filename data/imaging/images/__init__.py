"""Read tissue images, and store them as tiled pyramids."""
