"""Makes a `Step` of Dynamo's graph."""
