"""Custom tasks: a user's torch model with its data, or any object that implements `Task`."""
