"""What is this region? `find.find` reads a Dynamo graph and returns typed `matches`, or reasons. It changes nothing."""
