"""`--task detect`: a small federated head on a frozen, pretrained backbone."""
