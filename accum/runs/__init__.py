"""What any trainer's run needs: its files, signals, log and picture."""
