"""The public faces of reading: windows, the frame reader, the loader and its sampler."""
