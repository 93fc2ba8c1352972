"""The one training loop, with its optimizer, EMA and gradient accumulation."""
