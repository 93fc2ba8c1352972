"""What the RPN and the RoI heads share: box coding, sampling and RoIAlign."""
