"""Rows to tensors: group by source video, decode, and scatter into place."""
