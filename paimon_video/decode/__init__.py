"""A job to pixels in a buffer: decoders, conversion, augmentation, caches. Knows no table."""
