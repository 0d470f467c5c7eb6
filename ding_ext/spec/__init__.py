"""What a log means, and the one processor that applies that meaning."""
