"""Everything that is not a node: one road from files to a model, a file or a module."""
