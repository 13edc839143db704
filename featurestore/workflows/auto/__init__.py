"""`fstore auto`: the best classifier that the vectors allow, chosen without a test label."""
