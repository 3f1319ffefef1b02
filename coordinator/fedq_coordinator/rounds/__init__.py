"""One round: sampling, tasks, quorum, commit and evaluation."""
