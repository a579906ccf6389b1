"""From a loopy kernel to a Program: passes rewrite its loop nest, `lower` makes a tree, and a printer spells it."""
