"""What is particular to each family that the host can be made to build. ../builders.py has the table of them."""
