"""`--task classify`: a small convolutional network that gives each image one class."""
