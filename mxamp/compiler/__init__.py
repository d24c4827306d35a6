"""From a graph or a single call to a plan: each operator's precision, layout and kernel."""
