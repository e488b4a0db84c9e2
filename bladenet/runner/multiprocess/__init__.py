"""`bladenet run --transport grpc`: one command that runs every member as a daemon."""
