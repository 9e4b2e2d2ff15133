"""What any feature needs: time, logging, checks on arguments, and reading functions and values."""
