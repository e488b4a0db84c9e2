"""All that a node does with its owner's data: training, scoring and raising alarms."""
