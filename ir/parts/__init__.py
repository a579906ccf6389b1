"""A large kernel as smaller ones that run one after another."""
