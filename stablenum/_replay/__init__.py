"""A traced step and its inputs go in, and the origins of its faults come out."""
