"""Image datasets: format readers, train/test splits and partitioning among peers."""
