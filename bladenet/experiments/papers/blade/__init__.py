"""BLADE: a detector of blade icing, trained under a vote of validators."""
