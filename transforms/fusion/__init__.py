"""How nests that follow each other line up, for the steps that fuse them and the recipes that plan to."""
