"""The HTML report, its charts, and boxes drawn on images."""
