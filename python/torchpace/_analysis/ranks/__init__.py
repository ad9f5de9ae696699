"""Many ranks: their records, who waits for whom, and the merged report."""
