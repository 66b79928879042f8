"""The Compare node: run a workflow once for each of some values, and lay the pictures out in a grid."""
