"""How a model is made: a small tree that can be built, and written into a header."""
