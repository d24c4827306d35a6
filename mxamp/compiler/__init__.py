"""The fusing compiler: operators decompose into primitives, which run as one native operator."""
