"""The code that Dynamo traces around the user's step."""
