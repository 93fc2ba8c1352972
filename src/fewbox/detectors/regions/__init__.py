"""What the heads that look at regions share."""
