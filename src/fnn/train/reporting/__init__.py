"""What a run shows of itself: its history, its progress, and the view that callbacks get."""
