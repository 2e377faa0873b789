"""Reports as plain data and as words. Nothing here traces or runs a step."""
