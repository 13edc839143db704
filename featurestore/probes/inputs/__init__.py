"""What a classifier is given: blocks of numbers, made of stored vectors and table cells with NumPy alone."""
