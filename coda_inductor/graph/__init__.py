"""What a Dynamo graph's nodes compute, read and write, and how one call can replace several."""
