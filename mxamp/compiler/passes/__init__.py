"""The passes of pipeline.py, one a file. Each takes a graph and returns a new one."""
