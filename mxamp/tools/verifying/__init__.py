"""`mxamp run --verify`: a script's first steps, run again beside stock MXNet in float32."""
