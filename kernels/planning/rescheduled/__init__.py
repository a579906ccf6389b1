"""Plans for loops whose iterations depend on one another, which first change the order of those iterations."""
