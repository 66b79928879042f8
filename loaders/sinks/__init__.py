"""Where a checkpoint can go. A sink is given one, and never opens one."""
