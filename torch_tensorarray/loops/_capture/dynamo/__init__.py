"""Runs Dynamo, adds to its guards, and reads its graphs."""
